//! How the model takes a firewall batch: whole or not at all, and never with a dangling name.

use std::collections::BTreeMap;

use qosctl::model::names::CHAIN_PREFIX;
use qosctl::model::{Hook, Ruleset, Table};
use qosctl::plan::RulesetChange;

use super::{Reply, refuse_if};

type Tables = BTreeMap<Table, Ruleset>;

pub fn change(tables: &mut Tables, table: Table, change: &RulesetChange) -> Reply {
    let mut after = tables.clone();
    edit(after.entry(table).or_default(), change)?;
    refuse_if(has_dangling_name(&after), "a rule names a chain or set that is not there")?;
    *tables = after;
    Ok(())
}

fn edit(ruleset: &mut Ruleset, change: &RulesetChange) -> Reply {
    for hook in &change.removed_hooks {
        ruleset.hooks.remove(ruleset.hooks.iter().position(|old| old.same_as(hook)).ok_or("no such rule")?);
    }
    ruleset.hooks.extend(change.hooks.iter().map(|hook| Hook { position: None, ..hook.clone() }));
    ruleset.chains.extend(change.chains.clone());
    for (name, keys) in &change.removed_elements {
        let set = ruleset.sets.get_mut(name).ok_or("no such set")?;
        keys.iter().try_for_each(|key| set.elements.remove(key).map(drop).ok_or("no such element"))?;
    }
    for (name, set) in &change.sets {
        refuse_if(ruleset.sets.contains_key(name) == change.new_sets.contains(name), "the set exists, or does not")?;
        let kept = ruleset.sets.entry(name.clone()).or_insert_with(|| set.clone());
        kept.elements.extend(set.elements.clone());
    }
    change.removed_chains.iter().try_for_each(|name| ruleset.chains.remove(name).map(drop).ok_or("no such chain"))?;
    change.removed_sets.iter().try_for_each(|name| ruleset.sets.remove(name).map(drop).ok_or("no such set"))
}

fn has_dangling_name(tables: &Tables) -> bool {
    tables.iter().any(|(table, ruleset)| {
        let sets = if *table == Table::Nft { Some(ruleset) } else { tables.get(&Table::Ipset) };
        let exists = |name| ruleset.chains.contains_key(name) || sets.is_some_and(|sets| sets.sets.contains_key(name));
        let rules = ruleset.chains.values().flatten().chain(ruleset.hooks.iter().map(|hook| &hook.rule));
        let texts = rules.chain(ruleset.sets.values().flat_map(|set| set.elements.values()));
        let mut names = texts.filter_map(|text| text[text.find(CHAIN_PREFIX)?..].split(' ').next());
        names.any(|name| !exists(name))
    })
}
