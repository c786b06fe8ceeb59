//! `struct tc_tbf_qopt`. Buckets go as ticks, which read back exactly.

use crate::model::{Discipline, Kind, Knob};
use crate::netlink::attributes::{Bytes, RateSpec, View};

const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_TBF_PRATE64: u16 = 5;

pub fn encode(tbf: &Discipline) -> Bytes {
    let (rate, peak) = (tbf.get(Knob::Rate), tbf.get(Knob::Peakrate));
    let spec = |rate| RateSpec {
        rate,
        overhead: tbf.get(Knob::Overhead) as u16,
        mpu: tbf.get(Knob::Mpu) as u16,
        atm: tbf.get(Knob::Linklayer) == 1,
    };
    let peak_ticks = if peak == 0 { 0 } else { tbf.bucket_ticks(tbf.get(Knob::Mtu), peak) };
    let sizes = [tbf.get(Knob::Limit) as u32, tbf.bucket_ticks(tbf.get(Knob::Burst), rate), peak_ticks];
    let parameters = Bytes::default().ratespec(spec(rate)).ratespec(spec(peak)).words(&sizes);
    Bytes::default().attr(TCA_TBF_PARMS, &parameters.0).rate64(TCA_TBF_RATE64, rate).rate64(TCA_TBF_PRATE64, peak)
}

pub fn decode(options: View) -> Discipline {
    let parameters = options.at(TCA_TBF_PARMS);
    let (spec, peak) = (
        parameters.ratespec(0, options.get(TCA_TBF_RATE64)),
        parameters.ratespec(12, options.get(TCA_TBF_PRATE64)).rate,
    );
    let tbf = Discipline::new(Kind::Tbf)
        .with(Knob::Rate, spec.rate)
        .with(Knob::Peakrate, peak)
        .with(Knob::Overhead, spec.overhead.into())
        .with(Knob::Mpu, spec.mpu.into())
        .with(Knob::Linklayer, spec.atm.into())
        .with(Knob::Limit, parameters.u32(24).into());
    let (burst, mtu) = (tbf.bucket_bytes(parameters.u32(28), spec.rate), tbf.bucket_bytes(parameters.u32(32), peak));
    tbf.with(Knob::Burst, burst).with(Knob::Mtu, mtu)
}
