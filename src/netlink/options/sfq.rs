//! `struct tc_sfq_qopt_v1`.

use super::red;
use crate::model::{Discipline, Kind, Knob};
use crate::netlink::attributes::{Bytes, View};

const WORDS: [Knob; 7] =
    [Knob::Quantum, Knob::Perturb, Knob::Limit, Knob::Divisor, Knob::Flows, Knob::Depth, Knob::Headdrop];
const RED_AT: usize = 4 * WORDS.len();
const PROBABILITY_AT: usize = RED_AT + 16;
const STATISTICS: [u32; 6] = [0; 6];

pub fn encode(sfq: &Discipline) -> Bytes {
    // Given a limit, the kernel lowers `flows` to it; its own default limit leaves them alone.
    let word = |knob| {
        if knob == Knob::Limit && sfq.get(Knob::Flows) > sfq.get(Knob::Limit) { 0 } else { sfq.get(knob) as u32 }
    };
    red::encode_parameters(Bytes::default().words(&WORDS.map(word)), sfq, Knob::Redflowlimit)
        .words(&[sfq.get(Knob::Probability) as u32])
        .words(&STATISTICS)
}

pub fn decode(options: View) -> Discipline {
    let mut sfq = Discipline::new(Kind::Sfq).with(Knob::Probability, options.u32(PROBABILITY_AT).into());
    WORDS.iter().enumerate().for_each(|(index, knob)| sfq.set(*knob, options.u32(4 * index).into()));
    red::decode_parameters(&mut sfq, options.skip(RED_AT), 0);
    sfq
}
