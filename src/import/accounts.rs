//! Every rule of other people's, in any table, that bears on a packet's class, rate or DSCP.
//!
//! Those that `mangle` does not run are quoted in notes here.

use super::{Live, Notes};
use crate::matching::{Family, Field, interfaces};
use crate::model::names::CHAIN_PREFIX;
use crate::model::{Base, Effect, Rule, SurveyedTable};

#[derive(Clone, Copy, PartialEq)]
pub enum Bearing {
    Priority,
    Mark,
    Dscp,
    Rate,
}

/// By the rule's words, since those that the parsers do not know must count too.
pub fn bearings(rule: &Rule) -> impl Iterator<Item = Bearing> {
    const WORDS: [(Bearing, &[&str]); 4] = [
        (Bearing::Priority, &["-j CLASSIFY", "--map-prio", "priority set "]),
        (Bearing::Mark, &["-j MARK", "-j CONNMARK", "-j HMARK", "-j IPMARK", "--map-mark", "mark set "]),
        (Bearing::Dscp, &["-j DSCP", "-j TOS", "dscp set "]),
        (Bearing::Rate, &["--hashlimit-above", "b/s", "rate over ", "bytes/", "-j IMQ"]),
    ];
    let text = rule.listed.as_deref().unwrap_or_default();
    let sets_mark = rule.effects.iter().any(|effect| matches!(effect, Effect::SetMark(..) | Effect::CopyMark { .. }));
    let holds = move |(bearing, words): &(Bearing, &[&str])| {
        (*bearing == Bearing::Mark && sets_mark) || words.iter().any(|word| text.contains(word))
    };
    WORDS.into_iter().filter(holds).map(|(bearing, _)| bearing)
}

/// The chains that are not qosctl's, with each of their rules.
pub fn rules(table: &SurveyedTable) -> impl Iterator<Item = (&String, &Rule)> {
    let chains = table.chains.iter().filter(|(name, _)| !name.starts_with(CHAIN_PREFIX));
    chains.flat_map(|(name, chain)| chain.rules.iter().map(move |rule| (name, rule)))
}

/// Whether `mangle` runs the table for that family.
pub fn is_followed(table: &SurveyedTable, family: Family) -> bool {
    let chooses = |(_, rule)| bearings(rule).any(|bearing| matches!(bearing, Bearing::Priority | Bearing::Mark));
    ["inet", family.pick("ip", "ip6")].contains(&table.family.as_str()) && rules(table).any(chooses)
}

/// Such a chain sees only a connection's first packet.
pub fn is_nat(table: &SurveyedTable, base: &Base) -> bool {
    base.kind == "nat" || (table.flavour.is_some() && table.name == "nat")
}

pub fn quoted(table: &SurveyedTable, chain: &str, rule: &Rule) -> String {
    format!("{}, chain {chain}: {}", table.place, rule.listed.as_deref().unwrap_or_default())
}

/// `reads_marks` is whether a filter of the old trees does.
pub fn note_the_rest(live: &Live, reads_marks: bool, notes: &mut Notes) {
    let own = interfaces::number(live.interface);
    let is_elsewhere = |rule: &Rule| {
        [Field::From, Field::To].iter().all(|end| rule.case.test(*end).is_some_and(|test| !test.holds(Some(own))))
    };
    // nft lists iptables-nft's chains a second time, in a table that is hooked nowhere.
    for table in live.firewall.tables.iter().filter(|table| table.chains.values().any(|chain| chain.base.is_some())) {
        let is_followed = Family::BOTH.into_iter().any(|family| is_followed(table, family));
        let mut bases = table.chains.values().flat_map(|chain| &chain.base);
        let is_all_nat = bases.all(|base| is_nat(table, base));
        for (chain, rule) in rules(table).filter(|(_, rule)| !is_elsewhere(rule)) {
            let is_in_nat = is_all_nat || table.chains[chain].base.as_ref().is_some_and(|base| is_nat(table, base));
            let is_run = is_followed && !is_in_nat;
            for bearing in bearings(rule) {
                let quoted = quoted(table, chain, rule);
                match bearing {
                    Bearing::Dscp => notes.add(format!(
                        "this sets a DSCP, and is not in the policy; keep it, or write `set_dscp` or `wash`: {quoted}"
                    )),
                    Bearing::Rate => notes.add(format!("this limits a rate, and is not in the policy: {quoted}")),
                    Bearing::Mark if !reads_marks => {}
                    _ if is_run => {}
                    _ => notes.leave_out(format!("left out, since import does not follow that chain: {quoted}")),
                }
            }
        }
    }
}

/// What address translation does to this side's end of a connection.
#[derive(Clone, Copy)]
pub struct Translation {
    pub addresses: bool,
    pub ports: bool,
}

impl Translation {
    pub fn of(live: &Live, family: Family) -> Self {
        let is_of_family = |table: &&SurveyedTable| ["inet", family.pick("ip", "ip6")].contains(&table.family.as_str());
        let texts = live.firewall.tables.iter().filter(is_of_family).flat_map(rules).flat_map(|(_, rule)| &rule.listed);
        let words = ["-j MASQUERADE", "-j SNAT", "-j DNAT", "-j NETMAP", "masquerade", "snat ", "dnat "];
        let options =
            Vec::from_iter(texts.filter_map(|text| Some(words.iter().find_map(|word| text.split_once(word))?.1)));
        let has_port = |options: &&str| {
            ["--to-ports", "random", family.pick(":", "]:"), " :"].iter().any(|word| options.contains(word))
        };
        Self { addresses: !options.is_empty(), ports: options.iter().any(has_port) }
    }
}
