//! The chains that give a packet the priority, or the mark, of the first class that matches it.

use super::cgroups;
use super::writer::{Turn, Writer};
use crate::compile::Context;
use crate::matching::{Case, Field, Reach};
use crate::model::{Direction, Effect, Guard, Mark};
use crate::policy::ClassSpec;

/// The order and the grouping of a class's entries mean nothing, so they do not show in the rules.
pub fn turns<'a>(
    writer: &Writer,
    context: &Context,
    class: &'a ClassSpec,
    effect: &Effect,
    is_reversed: bool,
) -> Vec<Turn<'a>> {
    let cases = class.matches.iter().flat_map(|entry| &entry.cases);
    let cases = Case::joined(cases.map(|case| if is_reversed { case.reversed() } else { case.clone() }).collect());
    cases.into_iter().filter_map(|case| turn(writer, context, class, case, effect.clone(), is_reversed)).collect()
}

/// With the fields that no rule can test told by what it can.
pub fn turn<'a>(
    writer: &Writer,
    context: &Context,
    class: &'a ClassSpec,
    mut case: Case,
    effect: Effect,
    is_reversed: bool,
) -> Option<Turn<'a>> {
    let is_leaving = (context.section.direction == Direction::Uplink) != is_reversed;
    let (side, end) = if is_leaving { (Field::To, Field::Src) } else { (Field::From, Field::Dst) };
    if let Some(names) = case.test(Field::Vlan).map(|test| writer.names_with_tags(test)) {
        case = case.ignoring(Field::Vlan).and(side, names)?;
    }
    // A download shows none of these; its connection's uploads correct the class.
    let carried = case.tests().map(|(field, _)| field).filter(|field| field.facts().reach == Reach::Carried);
    for field in Vec::from_iter(carried.filter(|_| !is_leaving)) {
        case.test(field).is_none_or(|test| test.holds(None)).then_some(())?;
        case = case.ignoring(field);
    }
    let (mut case, mut guards) = (cgroups::as_of_now(writer, case)?, Vec::new());
    if let Some(holds) = case.test(Field::Local).map(|test| test.holds(Some(1))) {
        // What crosses a bridge, or leaves by the LAN's interface, is never this machine's.
        match writer.is_for_frames() || context.section.via.is_some() {
            true => (!holds).then_some(())?,
            false => guards.push(Guard::Local { end, holds }),
        }
        case = case.ignoring(Field::Local);
    }
    Some(Turn { class: &class.name, case, guards, effect })
}

/// The mark by which the user's own firewall chooses the class.
pub fn users_mark(class: &ClassSpec) -> Option<u32> {
    class.takes_marked.as_ref().and(class.mark).map(|mark| mark.value)
}

/// Leaves every mark alone. With `by_connection`, a packet with none of the user's goes by its connection's.
pub fn to_priority(writer: &mut Writer, context: &Context, chain: &str, by_connection: bool) {
    let mut all = Vec::new();
    for (index, class) in context.section.leaves().filter(|(_, class)| !class.from_table || !context.carrier.directory)
    {
        let effect = Effect::Classify(context.classid(index));
        if let Some(mark) = users_mark(class) {
            let ways = [vec![writer.mark_is(mark)], vec![writer.mark_is(0), writer.bits_are(Mark::Connection, mark)]];
            let turn =
                |guards: Vec<Guard>| Turn { class: &class.name, case: Case::ANY, guards, effect: effect.clone() };
            all.extend(ways.into_iter().take(1 + usize::from(by_connection)).map(turn));
        }
        all.extend(turns(writer, context, class, &effect, false));
    }
    // Otherwise a privileged program could choose its own class, or none.
    writer.always(chain, Effect::Classify(context.unmatched_priority()));
    writer.first_of(chain, all);
}

/// For a packet whose bits are clear, or are a mark of the user's. With `is_reversed`, it is one of the
/// section's connections' in the other direction.
pub fn to_mark(writer: &mut Writer, context: &Context, chain: &str, is_reversed: bool) {
    // Setting a mark would wipe out the user's, so the classes after one that takes those have a chain
    // that such a packet leaves at once.
    let (mut stretches, mut takers) = (vec![(0, Vec::new())], Vec::new());
    for (index, class) in context.section.leaves() {
        if let Some(mark) = users_mark(class) {
            takers.push((mark, &class.name));
            stretches.push((takers.len(), Vec::new()));
        }
        let marking = |mark| writer.set_mark(Mark::Packet, mark);
        let half = |(case, mark): &(Case, u32)| {
            let case = if is_reversed { case.reversed() } else { case.clone() };
            turn(writer, context, class, case, marking(*mark), is_reversed)
        };
        let mut new = match context.split.by_connection.get(&index) {
            Some(halves) => halves.iter().filter_map(half).collect(),
            None => turns(writer, context, class, &marking(context.ids[index].mark.unwrap_or(0)), is_reversed),
        };
        stretches.last_mut().into_iter().for_each(|(_, own)| own.append(&mut new));
    }
    for (earlier, own) in stretches.drain(1..).rev().filter(|(_, own)| !own.is_empty()) {
        let stretch = format!("{chain}{earlier}");
        for (mark, class) in &takers[..earlier] {
            writer.rule(&stretch, &Case::ANY, &[writer.mark_is(*mark)], Effect::Return, Some(class));
        }
        writer.first_of(&stretch, own);
        writer.always(chain, Effect::Jump(stretch));
    }
    stretches.into_iter().for_each(|(_, own)| writer.first_of(chain, own));
}
