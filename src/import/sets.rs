//! Someone else's address sets, as a policy's.

use std::collections::BTreeSet;

use super::accounts::{self, Goal};
use super::draft::PolicyDraft;
use super::{Live, Notes, yaml};
use crate::matching::{Family, Field, Lens, SetId};
use crate::model::{Guard, Probe, SurveyedTable};

/// Those that rules test in a table that has a say in classes.
pub fn to_read(table: &SurveyedTable) -> BTreeSet<String> {
    let has_say = Family::BOTH.into_iter().any(|family| Goal::Class.follows(table, family));
    let guards = accounts::rules(table).filter(|_| has_say).flat_map(|(_, rule)| &rule.guards);
    let named = |guard: &Guard| match guard {
        Guard::InSet(probe) | Guard::OutsideSet(probe) => Some(probe.set.clone()),
        _ => None,
    };
    guards.filter_map(named).collect()
}

/// The field that stands for the probe. The error says why there is none.
pub fn field(live: &Live, table: &SurveyedTable, probe: &Probe) -> Result<Field, String> {
    let name = &probe.set;
    let own = table.sets.get(name).filter(|_| probe.cut.is_none());
    let own = own.ok_or_else(|| format!("`{name}` could not be read as a plain set of addresses"))?;
    if live.firewall.tables.iter().filter_map(|table| table.sets.get(name)).any(|other| other != own) {
        return Err(format!("two sets are named `{name}`"));
    }
    let id = SetId::named(name).ok_or_else(|| format!("a policy's set cannot be named `{name}`"))?;
    Ok(probe.field.through(Lens::In(id)))
}

/// Writes out the sets that the matches name.
pub fn add(draft: &mut PolicyDraft, live: &Live, notes: &mut Notes) {
    let classes = draft.sections.iter().filter(|section| !section.is_ours).flat_map(|section| section.leaves());
    let tests = classes.flat_map(|class| &class.cases).flat_map(|case| case.tests());
    let names = tests.filter_map(|(field, _)| if let Field::In(_, set) = field { Some(set.name()) } else { None });
    for name in BTreeSet::from_iter(names) {
        let elements = live.firewall.tables.iter().find_map(|table| table.sets.get(&name)).into_iter().flatten();
        let quoted = |element: &String| if element.contains(':') { yaml::scalar(element) } else { element.clone() };
        let (set, note) = match Vec::from_iter(elements.map(quoted)) {
            none if none.is_empty() => (
                "{external: true}".into(),
                format!("is empty; whatever fills it must now fill `qosctl-{name}-4` or `-6`"),
            ),
            all => (
                format!("[{}]", all.join(", ")),
                "is as it stands now; if a resolver or a program fills it, write `domains` or `external`".into(),
            ),
        };
        notes.add(format!("the set `{name}` {note}"));
        draft.sets.push((name, set));
    }
}
