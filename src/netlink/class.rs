//! The options of HTB, HFSC and qfq classes.

use super::attributes::{Bytes, RateSpec, View};
use crate::model::{Curve, HtbClass, Kind, Shape};

const TCA_HTB_PARMS: u16 = 1;
const TCA_HTB_RATE64: u16 = 6;
const TCA_HTB_CEIL64: u16 = 7;
const TCA_HTB_PAD: u16 = 8;
const TCA_HFSC_RSC: u16 = 1;
const TCA_HFSC_FSC: u16 = 2;
const TCA_HFSC_USC: u16 = 3;
const TCA_QFQ_WEIGHT: u16 = 1;
const TCA_QFQ_LMAX: u16 = 2;

pub fn encode(shape: &Shape) -> Bytes {
    match *shape {
        Shape::Htb(class) => {
            let spec = |rate| RateSpec { rate, overhead: class.overhead, mpu: class.mpu, atm: class.atm };
            let level = 0;
            let parameters = Bytes::default().ratespec(spec(class.rate)).ratespec(spec(class.ceil));
            let parameters =
                parameters.words(&[class.burst_ticks, class.cburst_ticks, class.quantum, level, class.prio]);
            Bytes::default()
                .attr(TCA_HTB_PARMS, &parameters.0)
                .rate64(TCA_HTB_RATE64, class.rate)
                .rate64(TCA_HTB_CEIL64, class.ceil)
        }
        Shape::Hfsc { real_time, link_share, upper_limit } => {
            let curves = [(TCA_HFSC_RSC, real_time), (TCA_HFSC_FSC, link_share), (TCA_HFSC_USC, upper_limit)];
            let present = curves.into_iter().filter_map(|(id, curve)| Some((id, curve?)));
            present.fold(Bytes::default(), |bytes, (id, curve)| {
                bytes.attr(id, &Bytes::default().words(&[curve.m1, curve.d, curve.m2]).0)
            })
        }
        Shape::Qfq { weight, maxpkt } => {
            Bytes::default().attr_u32(TCA_QFQ_WEIGHT, weight).attr_u32(TCA_QFQ_LMAX, maxpkt)
        }
    }
}

/// `None` for the bands and flows that other kinds list as classes.
pub fn decode(kind: Kind, options: View) -> Option<Shape> {
    let curve = |id| options.get(id).map(|curve| Curve { m1: curve.u32(0), d: curve.u32(4), m2: curve.u32(8) });
    match kind {
        Kind::Htb => {
            let parameters = options.at(TCA_HTB_PARMS);
            let spec = parameters.ratespec(0, options.get(TCA_HTB_RATE64));
            Some(Shape::Htb(HtbClass {
                rate: spec.rate,
                ceil: parameters.ratespec(12, options.get(TCA_HTB_CEIL64)).rate,
                burst_ticks: parameters.u32(24),
                cburst_ticks: parameters.u32(28),
                quantum: parameters.u32(32),
                prio: parameters.u32(40),
                overhead: spec.overhead,
                mpu: spec.mpu,
                atm: spec.atm,
            }))
        }
        Kind::Hfsc => Some(Shape::Hfsc {
            real_time: curve(TCA_HFSC_RSC),
            link_share: curve(TCA_HFSC_FSC),
            upper_limit: curve(TCA_HFSC_USC),
        }),
        Kind::Qfq => {
            Some(Shape::Qfq { weight: options.at(TCA_QFQ_WEIGHT).u32(0), maxpkt: options.at(TCA_QFQ_LMAX).u32(0) })
        }
        _ => None,
    }
}

/// Whether `encode` says all that the dump did.
pub fn is_whole(shape: &Shape, options: View) -> bool {
    let encoded = encode(shape);
    let ours = View(&encoded.0);
    options.attributes().all(|(id, theirs)| match (shape, id) {
        (Shape::Htb(_), TCA_HTB_PAD) => true,
        // The ceiling has a link layer of its own, which the model takes to be the rate's.
        (Shape::Htb(_), TCA_HTB_PARMS) => {
            theirs.0.len() == ours.at(id).0.len() && theirs.ratespec(12, None) == ours.at(id).ratespec(12, None)
        }
        _ => ours.get(id).is_some_and(|ours| ours.0 == theirs.0),
    })
}
