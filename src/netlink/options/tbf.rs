//! `struct tc_tbf_qopt`. Buckets go as ticks, which read back exactly.

use crate::model::{Discipline, Kind};
use crate::netlink::attributes::{Bytes, RateSpec, View};

const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_TBF_PRATE64: u16 = 5;

pub fn encode(tbf: &Discipline) -> Bytes {
    let (rate, peak) = (tbf.get("rate"), tbf.get("peakrate"));
    let spec = |rate| RateSpec {
        rate,
        overhead: tbf.get("overhead") as u16,
        mpu: tbf.get("mpu") as u16,
        atm: tbf.get("linklayer") == 1,
    };
    let peak_ticks = if peak == 0 { 0 } else { tbf.bucket_ticks(tbf.get("mtu"), peak) };
    let sizes = [tbf.get("limit") as u32, tbf.bucket_ticks(tbf.get("burst"), rate), peak_ticks];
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
        .with("rate", spec.rate)
        .with("peakrate", peak)
        .with("overhead", spec.overhead.into())
        .with("mpu", spec.mpu.into())
        .with("linklayer", spec.atm.into())
        .with("limit", parameters.u32(24).into());
    let (burst, mtu) = (tbf.bucket_bytes(parameters.u32(28), spec.rate), tbf.bucket_bytes(parameters.u32(32), peak));
    tbf.with("burst", burst).with("mtu", mtu)
}
