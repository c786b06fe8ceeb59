//! Collects rules for each table of one back end.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::lists::{self, MOST_MULTIPLIED, MOST_RULES, Stages};
use crate::firewall::{Abilities, Backend};
use crate::matching::{Case, Family};
use crate::model::names::{self, CHAIN_PREFIX};
use crate::model::{AddressSet, Effect, Element, Guard, Handle, Mark, Masked, Probe, Rule, Ruleset, Table};

/// What a set's element does to a packet.
pub struct Treatment {
    pub mark: u32,
    pub class: Option<Handle>,
    /// Where an element cannot set some bits of a mark, it goes to a chain for the class.
    pub chain: String,
}

pub struct Writer {
    pub backend: &'static dyn Backend,
    /// Whose rules are being written.
    pub interface: String,
    pub mask: u32,
    tables: Vec<Table>,
    rulesets: BTreeMap<Table, Ruleset>,
}

impl Writer {
    pub fn new(backend: &'static dyn Backend, has_ipv6: bool, mask: u32) -> Self {
        let tables = backend.abilities().tables_for(has_ipv6).collect();
        Self { backend, interface: String::new(), mask, tables, rulesets: BTreeMap::new() }
    }

    pub fn finish(self) -> BTreeMap<Table, Ruleset> {
        self.rulesets
    }

    pub fn abilities(&self) -> &'static Abilities {
        self.backend.abilities()
    }

    pub fn name(&self, role: &str) -> String {
        names::chain(&self.interface, role)
    }

    /// With the whole mark ours, there are no others.
    pub fn shares_priority_with_others(&self) -> bool {
        self.abilities().shares_priority && self.mask != u32::MAX
    }

    pub fn mark_is(&self, value: u32) -> Guard {
        Guard::Mark { of: Mark::Packet, bits: Masked { value, mask: self.mask }, negated: false }
    }

    /// Whether that mark has any of our bits.
    pub fn is_classified(&self, of: Mark, has_bits: bool) -> Guard {
        Guard::Mark { of, bits: Masked { value: 0, mask: self.mask }, negated: has_bits }
    }

    pub fn has_foreign_bits(&self, of: Mark) -> Guard {
        Guard::Mark { of, bits: Masked { value: 0, mask: !self.mask }, negated: true }
    }

    pub fn set_mark(&self, mark: Mark, value: u32) -> Effect {
        Effect::SetMark(mark, Masked { value, mask: self.mask })
    }

    /// Copies our bits from the other mark. Where one rule cannot, a chain goes bit by bit, so that
    /// a bit that is right is never disturbed.
    pub fn copy_mark(&mut self, chain: &str, guards: &[Guard], to: Mark) {
        if self.abilities().copies_bits || self.mask == u32::MAX {
            return self.when(chain, guards, Effect::CopyMark { to, read: self.mask, cleared: self.mask });
        }
        let (role, of) = if to == Mark::Connection { ("SAVE", Mark::Packet) } else { ("RESTORE", Mark::Connection) };
        let (helper, ours) = (self.name(role), self.mask);
        if !self.has_chain(&helper) {
            let bits = (0..32).map(|bit| 1 << bit).filter(|bit| ours & bit != 0);
            for bits in bits.flat_map(|mask| [mask, 0].map(|value| Masked { value, mask })) {
                self.when(&helper, &[Guard::Mark { of, bits, negated: false }], Effect::SetMark(to, bits));
            }
        }
        self.when(chain, guards, Effect::Jump(helper));
    }

    fn chain(&mut self, table: Table, name: &str) -> &mut Vec<Rule> {
        self.rulesets.entry(table).or_default().chains.entry(name.into()).or_default()
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.rulesets.values().any(|ruleset| ruleset.chains.contains_key(name))
    }

    pub fn declare(&mut self, name: &str) {
        for table in self.tables.clone() {
            self.chain(table, name);
        }
    }

    pub fn always(&mut self, chain: &str, effect: Effect) {
        self.when(chain, &[], effect);
    }

    pub fn when(&mut self, chain: &str, guards: &[Guard], effect: Effect) {
        self.rule(chain, &Case::ANY, guards, effect, None);
    }

    /// Whether the rules for `case` can end their chain: what needs further chains only returns from those.
    pub fn can_leave_by(&self, case: &Case, most: usize) -> bool {
        !lists::by_family(case, self.backend).iter().any(|case| lists::stages(case, self.backend, most).needs_chains())
    }

    /// `class` goes into a comment, with all but plain characters replaced.
    pub fn rule(&mut self, chain: &str, case: &Case, guards: &[Guard], effect: Effect, class: Option<&str>) {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let comment: Option<String> = class.map(|name| name.chars().map(plain).collect());
        let most = if effect == Effect::Return { MOST_RULES } else { MOST_MULTIPLIED };
        for table in self.tables.clone() {
            self.chain(table, chain);
            let cases = table
                .family()
                .map_or_else(|| lists::by_family(case, self.backend), |only| Vec::from_iter(case.within(only)));
            for case in cases {
                let stages = lists::stages(&case, self.backend, most);
                let effect = self.through_chains(table, &stages, effect.clone());
                let rule =
                    Rule { guards: guards.into(), effects: vec![effect], comment: comment.clone(), ..Rule::default() };
                self.chain(table, chain).extend(stages.head.into_iter().map(|case| Rule { case, ..rule.clone() }));
            }
        }
    }

    /// What the head's rules do, so that `effect` meets the packets that pass the other stages.
    fn through_chains(&mut self, table: Table, stages: &Stages, effect: Effect) -> Effect {
        if !stages.needs_chains() {
            return effect;
        }
        let rules = |cases: &[Case], effect: &Effect| {
            Vec::from_iter(cases.iter().map(|case| Rule {
                case: case.clone(),
                effects: vec![effect.clone()],
                ..Rule::default()
            }))
        };
        let everything = vec![table.family().map(Case::of_family).unwrap_or_default()];
        let (first, others) = stages.lists.split_first().unwrap_or((&everything, &[]));
        let next =
            others.iter().rev().fold(effect, |next, list| Effect::Goto(self.list_chain(table, rules(list, &next))));
        Effect::Jump(self.list_chain(table, [rules(&stages.exceptions, &Effect::Return), rules(first, &next)].concat()))
    }

    /// Named after its rules, so that an edit elsewhere leaves it alone.
    fn list_chain(&mut self, table: Table, rules: Vec<Rule>) -> String {
        let mut digest = names::hash(&String::from_iter(rules.iter().map(|rule| self.backend.spell_rule(rule))));
        loop {
            let name = names::list_chain(&self.interface, digest);
            let chain = self.chain(table, &name);
            if chain.is_empty() || *chain == rules {
                *chain = rules;
                return name;
            }
            digest += 1;
        }
    }

    /// Sends the packets of `case` at a netfilter hook to `chain`, by way of the one chain that
    /// all interfaces share there.
    pub fn hook(&mut self, hook: &str, case: &Case, chain: &str) {
        let shared = format!("{CHAIN_PREFIX}{hook}");
        if !self.has_chain(&shared) {
            for table in &self.tables {
                self.rulesets.entry(*table).or_default().inlets.push(self.backend.inlet(*table, hook, &shared));
            }
        }
        self.rule(&shared, case, &[], Effect::Jump(chain.into()), None);
    }

    /// Marks the packet as its element says and leaves the chain, if the set has one for it.
    pub fn look_up(&mut self, chain: &str, family: Family, probe: Probe, with_priority: bool) {
        let (case, elements_mark) = (Case::of_family(family), self.abilities().elements_mark);
        self.rule(chain, &case, &[], Effect::LookUp(probe.clone(), with_priority && elements_mark), None);
        if elements_mark {
            self.rule(chain, &case, &[Guard::InSet(probe)], Effect::Return, None);
        }
    }

    /// Adds `network` to `set`; with no `outcome`, the set only tells membership.
    pub fn element(&mut self, set: &str, network: IpNet, outcome: Option<Treatment>) {
        let Abilities { elements_mark, set_table, .. } = *self.abilities();
        let element = match outcome {
            None => Element::Member,
            Some(Treatment { mark, class, .. }) if elements_mark => {
                Element::Mark(Masked { value: mark, mask: self.mask }, class)
            }
            Some(Treatment { mark, class, chain }) => {
                if !self.has_chain(&chain) {
                    self.always(&chain, self.set_mark(Mark::Packet, mark));
                    class.into_iter().for_each(|class| self.always(&chain, Effect::Classify(class)));
                }
                Element::Goto(chain)
            }
        };
        let (family, is_map) = (Family::of(network), elements_mark || element != Element::Member);
        let sets = &mut self.rulesets.entry(set_table).or_default().sets;
        let set = sets.entry(set.into()).or_insert(AddressSet { family, is_map, elements: BTreeMap::new() });
        set.elements.insert(if elements_mark { network } else { network.addr().into() }, element);
    }
}
