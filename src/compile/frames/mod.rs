//! Filters that classify a frame by what it shows, where no firewall rule can.
//!
//! A download is queued before the firewall sees it. They tell its packets apart, and stand in
//! where its connection has no mark. On a bridge's port they take the frames that the rules miss.

mod headers;
mod program;
pub mod split;

use std::collections::BTreeMap;

use super::Context;
use crate::diagnostic::{Code, Diagnostics};
use crate::matching::{Case, Field, Test, Values};
use crate::model::names::{EACH_PACKET_PRIO, UNSEEN_PRIO};
use crate::model::{Classifier, Direction, Filter, FilterSlot, Handle, Instruction, Verdict};
use program::Frames;

/// A frame passes each in turn, at up to 1,000 instructions. Where they only stand in for rules or
/// marks, they stop short of costing an unknown packet much.
const MOST_STANDING_IN: usize = 8;
const MOST_PROGRAMS: usize = 256;
/// Room for the leaps between a long case's ends.
const SLACK: usize = 16;

/// Cases, each with the index of its class.
type Turns = Vec<(Case, usize)>;

/// `verdict` is for the packets of a class.
pub fn filters(
    context: &Context,
    verdict: &dyn Fn(usize) -> Verdict,
    problems: &mut Diagnostics,
) -> BTreeMap<FilterSlot, Filter> {
    let section = context.section;
    if context.carrier.frames_alone && !context.features.bpf {
        context.report_missing("bpf classifier, which these classes need", "cls_bpf", section.span, problems);
    }
    let each_packet = context.split.each_packet.clone();
    let mut lists = vec![(EACH_PACKET_PRIO, each_packet, true)];
    lists.extend(context.carrier.frames.then(|| (UNSEEN_PRIO, by_frame(context), context.carrier.frames_alone)));

    let mut filters = BTreeMap::new();
    for (first_prio, turns, must_fit) in lists {
        let (programs, is_whole) = pack(turns, context, if must_fit { MOST_PROGRAMS } else { MOST_STANDING_IN });
        if must_fit && !is_whole {
            let message = format!("the {}'s matches are too many to be tried on each frame", section.direction);
            problems.error(Code::Limit, section.span, message, "shorten the lists, or queue downloads with `via`");
        }
        filters.extend((first_prio..).map(FilterSlot::at).zip(programs.into_iter().map(|(code, class)| {
            Filter::new(Classifier::Program { code, verdict: Verdict { class: None, ..verdict(class) } })
        })));
    }
    filters
}

/// The section's order, for a packet of which only its frame is known. Unless that is sure to be
/// enough, what matches nothing goes on to the filter that counts it as unclassified.
fn by_frame(context: &Context) -> Turns {
    let (section, is_alone) = (context.section, context.carrier.frames_alone);
    let is_upload = section.direction == Direction::Uplink;
    let (mut turns, mut is_enough) = (Turns::new(), true);
    for (index, class) in section.leaves() {
        // No more than that fit.
        if !is_alone && turns.len() > MOST_STANDING_IN * program::LONGEST {
            return turns;
        }
        for whole in class.takes_marked.clone().into_iter().chain(class.cases()) {
            let mut case = Some(whole.clone());
            for (field, test) in whole.tests() {
                is_enough &= !matches!(field, Field::From | Field::Mac | Field::In(..) | Field::Tail(..))
                    && (is_upload || is_alone || !split::is_hidden(field));
                let holds = match field {
                    _ if program::can_test(field) => continue,
                    Field::Local if is_upload => test.holds(Some(0)),
                    Field::User | Field::Within(_) | Field::ConnBytes => test.holds(None),
                    Field::In(..) => test.holds(Some(0)),
                    _ => false,
                };
                case = case.filter(|_| holds).map(|case| case.ignoring(field));
            }
            turns.extend(case.map(|case| (case, index)));
        }
    }
    turns.extend(is_enough.then_some((Case::ANY, section.default)));
    turns
}

/// Programs, each with one of its classes; and whether they hold all the turns, and not only the first.
fn pack(mut turns: Turns, context: &Context, most: usize) -> (Vec<(Vec<Instruction>, usize)>, bool) {
    // A tin is set by the filter's action, so each program has one, and returns no class.
    let tin = |class: usize| context.section.classes[class].tin;
    let result = |class: usize| tin(class).map_or(context.classid(class), |_| Handle::from(u32::MAX));
    let is_tested = |field: &Field| turns.iter().any(|(case, _)| case.test(*field).is_some());
    let fields = Field::all().filter(is_tested).collect();
    let frames = Frames { link_header: context.link_header, mark_mask: context.mask, fields };
    let room = program::LONGEST - frames.program(&[]).len() - SLACK;
    let (mut groups, mut left, mut is_whole) = (Vec::<Turns>::new(), 0, true);
    turns.reverse();
    while let Some((case, class)) = turns.pop().filter(|_| is_whole) {
        let length = if case.size() > room { usize::MAX } else { program::length(&case) };
        if groups.last().is_some_and(|group| tin(group[0].1) != tin(class)) {
            left = 0;
        }
        if length > room {
            let halves = halves(&case);
            is_whole = !halves.is_empty();
            turns.extend(halves.into_iter().map(|half| (half, class)));
        } else if length.max(1) <= left || groups.len() < most {
            if length.max(1) > left {
                groups.push(Turns::new());
                left = room;
            }
            left -= length;
            groups.last_mut().into_iter().for_each(|group| group.push((case.clone(), class)));
        } else {
            is_whole = false;
        }
    }
    let program = |group: Turns| {
        let first = group[0].1;
        (frames.program(&Vec::from_iter(group.into_iter().map(|(case, class)| (case, result(class))))), first)
    };
    (groups.into_iter().map(program).collect(), is_whole)
}

/// Cut in its longest list; nothing if that cannot be done.
fn halves(case: &Case) -> Vec<Case> {
    let Some((field, test)) = case.tests().max_by_key(|(_, test)| test.values.intervals().len()) else {
        return Vec::new();
    };
    let values = match field.domain(case.family()) {
        _ if !test.negated => test.values.clone(),
        Some(domain) => Values::from(domain).without(&test.values),
        None => return Vec::new(),
    };
    let halves = values.intervals().chunks(values.intervals().len().div_ceil(2).max(1));
    halves
        .filter_map(|half| case.clone().ignoring(field).and(field, Test::from(Values::from_iter(half.iter().copied()))))
        .collect()
}
