//! `set_dscp` and `wash`. They come after the classifier, so that matches see the earlier value.

use std::collections::BTreeSet;

use super::classify;
use super::writer::{Turn, Writer};
use crate::compile::{Context, allocate};
use crate::diagnostic::{Code, Diagnostics};
use crate::matching::{Case, Family, Field, Values};
use crate::model::{Effect, Guard, Mark};

/// Ends `chain` with the rules that give each packet its class's DSCP.
pub fn write(writer: &mut Writer, context: &Context, chain: &str, problems: &mut Diagnostics) {
    let section = context.section;
    let usual = section.dscp_of(section.default);
    let is_uniform = section.leaves().all(|(index, _)| section.dscp_of(index) == usual);
    if is_uniform {
        return usual.into_iter().for_each(|dscp| set(writer, chain, &[], dscp));
    }
    let dscps = Vec::from_iter(BTreeSet::from_iter(section.leaves().filter_map(|(index, _)| section.dscp_of(index))));
    let holder = if section.is_redirected() { Mark::Connection } else { Mark::Packet };
    let marks = || {
        let own = context.ids.iter().enumerate().filter_map(|(index, ids)| Some((ids.mark?, index)));
        let all = own.chain(context.split.other_marks.iter().map(|(mark, index)| (*mark, *index)));
        all.chain([(0, section.default)])
    };
    if context.carrier.mark && context.split.each_packet.is_empty() {
        section.wash.then(|| set(writer, chain, &[], 0));
        for (mark, dscp) in marks().filter_map(|(mark, index)| Some((mark, section.dscp_of(index)?))) {
            (dscp != 0 || !section.wash).then(|| set(writer, chain, &[writer.bits_are(holder, mark)], dscp));
        }
        return;
    }

    // No rule can test the priority, and an earlier rule's DSCP would mislead the later ones. So a
    // second classifier notes the DSCP in the packet's mark for a moment.
    if dscps.len() as u64 >= 1 << context.mask.count_ones() {
        let message = format!(
            "the {} sets {} DSCPs, and `mark_mask` has too few bits to tell them apart",
            section.direction,
            dscps.len()
        );
        problems.error(Code::MaskTooSmall, section.span, message, "widen `mark_mask`");
    }
    let number = |dscp: Option<u8>| {
        allocate::spread(
            dscps.iter().position(|own| Some(*own) == dscp).map_or(0, |place| place as u64 + 1),
            context.mask,
        )
    };
    let noting = |index: usize| writer.set_mark(Mark::Packet, number(section.dscp_of(index)));
    let mut turns = Vec::new();
    if context.carrier.mark {
        let by_mark = |(mark, index)| (Case::of(Field::Mark, Values::one(mark)), index);
        for (case, index) in context.split.each_packet.iter().cloned().chain(marks().map(by_mark)) {
            // By now every connection has its mark.
            let guards = case.required(Field::Mark).map_or(vec![Vec::new()], |marks| {
                marks.points().map(|mark| vec![writer.bits_are(holder, mark as u32)]).collect()
            });
            let turn = classify::turn(
                writer,
                context,
                &section.classes[index],
                case.ignoring(Field::Mark),
                noting(index),
                false,
            );
            turns.extend(
                turn.iter()
                    .flat_map(|turn| guards.iter().map(|guards| Turn { guards: guards.clone(), ..turn.clone() })),
            );
        }
    } else {
        turns.extend(
            section.leaves().flat_map(|(index, class)| classify::turns(writer, context, class, &noting(index), false)),
        );
    }
    let (otherwise, noted) = (noting(section.default), format!("{chain}2"));
    while turns.pop_if(|turn| turn.effect == otherwise).is_some() {}
    writer.always(&noted, otherwise);
    writer.first_of(&noted, turns);
    writer.always(chain, Effect::Jump(noted));
    dscps.iter().for_each(|dscp| set(writer, chain, &[writer.mark_is(number(Some(*dscp)))], *dscp));
    writer.always(chain, writer.set_mark(Mark::Packet, 0));
}

fn set(writer: &mut Writer, chain: &str, guards: &[Guard], dscp: u8) {
    Family::BOTH
        .into_iter()
        .for_each(|family| writer.rule(chain, &Case::of_family(family), guards, Effect::SetDscp(dscp), None));
}
