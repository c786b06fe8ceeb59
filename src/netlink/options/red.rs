//! red and choke, which share `struct tc_red_qopt`.

use crate::model::{Discipline, Kind, Knob};
use crate::netlink::attributes::{Bytes, View};

const TCA_RED_PARMS: u16 = 1;
const TCA_RED_STAB: u16 = 2;
const TCA_RED_MAX_P: u16 = 3;
const TCA_RED_FLAGS: u16 = 4;
/// In the order of their bits.
const FLAGS: [Knob; 4] = [Knob::Ecn, Knob::Harddrop, Knob::Adaptive, Knob::Nodrop];
/// The part of the struct that sfq embeds too: three words, then these bytes.
const WORDS: [Knob; 2] = [Knob::Min, Knob::Max];
const LOGS: [Knob; 3] = [Knob::Ewma, Knob::Plog, Knob::ScellLog];

fn flags(discipline: &Discipline) -> u8 {
    FLAGS.iter().enumerate().fold(0, |flags, (bit, knob)| flags | (discipline.get(*knob) as u8) << bit)
}

pub fn encode_parameters(bytes: Bytes, discipline: &Discipline, limit: Knob) -> Bytes {
    let words = bytes.words(&[discipline.get(limit) as u32]).words(&WORDS.map(|knob| discipline.get(knob) as u32));
    // red takes its flags in an attribute, and refuses them in both places.
    let flags = if discipline.kind == Kind::Red { 0 } else { flags(discipline) };
    words.raw(&LOGS.map(|knob| discipline.get(knob) as u8)).raw(&[flags])
}

pub fn decode_parameters(discipline: &mut Discipline, parameters: View, flags: u32) {
    WORDS.iter().zip([4, 8]).for_each(|(knob, offset)| discipline.set(*knob, parameters.u32(offset).into()));
    LOGS.iter().zip(12..).for_each(|(knob, offset)| discipline.set(*knob, parameters.u8(offset).into()));
    let flags = flags | u32::from(parameters.u8(15));
    FLAGS.iter().enumerate().for_each(|(bit, knob)| discipline.set(*knob, (flags >> bit & 1).into()));
}

pub fn encode(discipline: &Discipline) -> Bytes {
    let decay_per_cell = discipline.idle_decay_per_tick() * (discipline.get(Knob::ScellLog) as f64).exp2();
    let idle_table: Vec<u8> =
        (0..255).map(|cell| (f64::from(cell) * decay_per_cell).min(31.0) as u8).chain([31]).collect();
    let options = Bytes::default()
        .attr(TCA_RED_PARMS, &encode_parameters(Bytes::default(), discipline, Knob::Limit).0)
        .attr(TCA_RED_STAB, &idle_table)
        .attr_u32(TCA_RED_MAX_P, discipline.get(Knob::Probability) as u32);
    match discipline.kind {
        Kind::Red => {
            options.attr(TCA_RED_FLAGS, &Bytes::default().words(&[flags(discipline).into(), (1 << FLAGS.len()) - 1]).0)
        }
        _ => options,
    }
}

pub fn decode(mut discipline: Discipline, options: View) -> Discipline {
    let parameters = options.at(TCA_RED_PARMS);
    decode_parameters(&mut discipline, parameters, options.at(TCA_RED_FLAGS).u32(0));
    discipline.with(Knob::Limit, parameters.u32(0).into()).with(Knob::Probability, options.at(TCA_RED_MAX_P).number())
}
