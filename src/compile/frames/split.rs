//! Divides a downlink's matches between the connection's mark and each packet's frame.
//!
//! NAT hides a download's destination from its frame. Where an entry tests that and, say, the
//! DSCP, the firewall decides the first half, and gives the connection a mark that stands for
//! "these entries if their other halves hold, and else that class".

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::compile::Context;
use crate::compile::allocate;
use crate::diagnostic::{Code, Diagnostics};
use crate::matching::{Case, Field, Reach, Test, Values};
use crate::policy::{ClassSpec, Reason, Section};

/// A longer list is quicker in the firewall's trees.
const LONGEST_IN_FRAME: usize = 16;
/// In pairs of cases compared.
const MOST_WORK: usize = 20_000_000;

/// Empty where no entry tests each packet.
#[derive(Default)]
pub struct Split {
    /// By class, in place of its own cases: each with the mark that its connections get.
    pub by_connection: HashMap<usize, Vec<(Case, u32)>>,
    /// The marks that are no class's own, each with the class for packets that pass no test.
    pub other_marks: BTreeMap<u32, usize>,
    /// In first-match order, ahead of the fw filter.
    pub each_packet: Vec<(Case, usize)>,
}

/// Whether NAT, or the queue's place before routing, keeps it from a download's frame.
pub fn is_hidden(field: Field) -> bool {
    let is_beyond_programs = matches!(field, Field::In(..) | Field::Tail(..)) || field.facts().reach == Reach::Carried;
    is_beyond_programs
        || matches!(field, Field::Dst | Field::Dport | Field::To | Field::Local | Field::ConnBytes | Field::Mark)
}

struct Halves {
    class: usize,
    /// `None` where the frame tells all.
    connection: Option<Case>,
    /// `None` where the connection does.
    frame: Option<Case>,
}

fn halves(case: &Case, class: usize) -> Halves {
    if case.field_with(Reach::EachPacket).is_none() {
        return Halves { class, connection: Some(case.clone()), frame: None };
    }
    let is_each = |field: Field| field.facts().reach == Reach::EachPacket;
    let is_for_firewall = |(field, test): &(Field, &Test)| {
        !is_each(*field) && (is_hidden(*field) || test.values.intervals().len() > LONGEST_IN_FRAME)
    };
    let frame = case.tests().filter(is_for_firewall).fold(case.clone(), |case, (field, _)| case.ignoring(field));
    let connection = Field::all().filter(|field| is_each(*field)).fold(case.clone(), Case::ignoring);
    Halves { class, connection: (frame != *case).then_some(connection), frame: Some(frame) }
}

pub fn needs_connections(section: &Section) -> bool {
    let mut choices = section.choices().filter(|choice| !matches!(choice.reason, Reason::Default));
    choices.any(|choice| halves(choice.case, 0).connection.is_some())
}

/// The places of the entries whose other halves a connection's packets are tried on, and the class whose
/// entry takes them otherwise.
type Outcome = (Vec<usize>, Option<usize>);

struct OutcomeSearch<'a> {
    turns: &'a [Halves],
    work_left: usize,
    found: Vec<(Case, Outcome)>,
}

impl OutcomeSearch<'_> {
    /// For connections in `region`, whose last open entry is at the end of `open`.
    fn follow(&mut self, region: Case, open: Vec<usize>) -> Option<()> {
        (open.len() <= LONGEST_IN_FRAME).then_some(())?;
        for (place, turn) in self.turns.iter().enumerate().skip(open.last()? + 1) {
            self.work_left = self.work_left.checked_sub(1)?;
            let Some((case, part)) = turn.connection.as_ref().and_then(|case| Some((case, region.intersect(case)?)))
            else {
                continue;
            };
            self.work_left = self.work_left.checked_sub(100 + part.size())?;
            match turn.frame {
                Some(_) => self.follow(part, [&open[..], &[place]].concat())?,
                None => self.found.push((part, (open.clone(), Some(turn.class)))),
            }
            if case.covers(&region) {
                return Some(());
            }
        }
        self.found.push((region, (open, None)));
        Some(())
    }
}

/// A mirror that cannot be split keeps the entries that hold for whole connections.
pub fn of(context: &Context, problems: &mut Diagnostics) -> Split {
    let section = context.section;
    let Some((entry, field)) = section.test_of(|field| field.facts().reach == Reach::EachPacket) else {
        return Split::default();
    };
    let own = |(index, class): (usize, &ClassSpec)| {
        let mut turns = Vec::from_iter(class.cases().iter().map(|case| halves(case, index)));
        turns.sort_by_key(|turn| turn.frame.is_some());
        turns
    };
    let mut turns = Vec::from_iter(section.leaves().flat_map(own));
    let get_bpf = context.features.distribution.load(&["cls_bpf"]) + ", or queue downloads with `via`";
    let (reason, fix) = match context.features.bpf.then(|| divide(&turns, context)) {
        Some(Ok(split)) => return split,
        Some(Err(obstacle)) => obstacle,
        None => ("this kernel has no bpf classifier", get_bpf.as_str()),
    };
    let message = format!("downloads cannot be classified by `{}`: {reason}", field.name());
    match section.mirrored {
        true => problems.warn(Code::NotMirrored, entry.span, message + ", so `mirror` leaves such entries out", fix),
        false => problems.error(Code::WrongDirection, entry.span, message, fix),
    };
    turns.retain(|turn| turn.frame.is_none());
    divide(&turns, context).unwrap_or_default()
}

fn divide(turns: &[Halves], context: &Context) -> Result<Split, (&'static str, &'static str)> {
    let section = context.section;
    let own_mark = |class: usize| context.ids[class].mark.unwrap_or(0);
    let mut search = OutcomeSearch { turns, work_left: MOST_WORK, found: Vec::new() };
    let mut owners = Vec::new();
    for (place, Halves { class, connection, frame }) in turns.iter().enumerate() {
        match (connection.clone(), frame) {
            (Some(case), None) => search.found.push((case, (Vec::new(), Some(*class)))),
            (Some(case), Some(_)) => search.follow(case, vec![place]).ok_or((
                "too many such entries overlap",
                "give their LAN addresses and ports to fewer entries, or queue downloads with `via`",
            ))?,
            (None, _) => {}
        }
        owners.resize(search.found.len(), *class);
    }

    // The default class's own mark says that nothing has matched.
    let needs_mark = |(open, class): &&Outcome| !open.is_empty() || *class == Some(section.default);
    let open = search.found.iter().map(|(_, outcome)| outcome).filter(needs_mark);
    let name = |class: usize| &section.classes[class].name[..];
    let keys = BTreeMap::from_iter(open.map(|outcome @ (open, class)| {
        (outcome, Vec::from_iter(open.iter().map(|place| name(turns[*place].class)).chain(class.map(name))).join("/"))
    }));
    if keys.keys().any(|(open, _)| !open.is_empty()) && section.classes.iter().any(|class| class.takes_marked.is_some())
    {
        return Err(("a class there goes by your own marks", "test no LAN address or port beside it"));
    }
    let numbers = allocate::spare_marks(context, keys.values())
        .ok_or(("`mark_mask` has too few bits for that", "widen `mark_mask`, or queue downloads with `via`"))?;
    let marks: BTreeMap<&Outcome, u32> = keys.into_keys().zip(numbers).collect();

    let mut split = Split::default();
    split.by_connection.extend(section.leaves().map(|(index, _)| (index, Vec::new())));
    for ((case, outcome), owner) in search.found.iter().zip(owners) {
        let mark = marks.get(outcome).copied().unwrap_or(own_mark(owner));
        split.by_connection.entry(owner).or_default().push((case.clone(), mark));
    }
    let (mut ending_in, mut open_at) = (HashMap::<usize, Vec<u32>>::default(), HashMap::<usize, Vec<u32>>::default());
    for ((open, class), mark) in marks {
        split.other_marks.insert(mark, class.unwrap_or(section.default));
        class.iter().for_each(|class| ending_in.entry(*class).or_default().push(mark));
        open.iter().for_each(|place| open_at.entry(*place).or_default().push(mark));
    }

    // An entry that any connection is tried on must leave those alone that an earlier class has taken.
    let last_for_all = turns.iter().rposition(|turn| turn.connection.is_none()).map(|place| turns[place].class);
    let marked = |case: &Case, marks: Vec<u32>| case.clone().and(Field::Mark, Values::each(marks));
    let mut waiting = turns.iter().enumerate().peekable();
    for (index, class) in section.leaves() {
        let mut is_taker = class.takes_marked.is_some();
        while let Some((place, turn)) = waiting.next_if(|(_, turn)| turn.class == index) {
            is_taker |= turn.frame.is_none();
            let case = match (&turn.connection, &turn.frame) {
                (Some(_), Some(frame)) => marked(frame, open_at.remove(&place).unwrap_or_default()),
                // Those with no mark have filters of their own.
                (None, Some(frame)) if context.carrier.frames => {
                    frame.clone().and(Field::Mark, Test::from(Values::one(0u8)).opposite())
                }
                (_, frame) => frame.clone(),
            };
            split.each_packet.extend(case.map(|case| (case, index)));
        }
        if is_taker && last_for_all.is_some_and(|last| index < last) {
            let mut marks = ending_in.remove(&index).unwrap_or_default();
            marks.extend((index != section.default || class.takes_marked.is_some()).then(|| own_mark(index)));
            split.each_packet.extend(marked(&Case::ANY, marks).map(|case| (case, index)));
        }
    }
    Ok(split)
}
