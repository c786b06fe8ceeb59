//! Collects rules for each table of one back end.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::lists::{self, Stages};
use super::tree::Arranger;
use crate::firewall::{Abilities, Backend};
use crate::matching::{Case, Cgroup, Field, Test, Values, interfaces, syntax, vlan};
use crate::model::names::{self, CHAIN_PREFIX, LIST_ROLE, SET_ROLE, TREE_ROLE};
use crate::model::{AddressSet, Effect, Element, Guard, LinkFacts, Mark, Masked, Probe, Rule, Ruleset, Table};

/// nftables nests 15 chains, and a classifier is at most the fifth.
const MOST_LEVELS: usize = 9;
/// For the tree of each of a case's two longest lists.
const LIST_LEVELS: usize = 2;

const LONGEST_IN_RULES: usize = 1000;

/// One step of the first-match order.
#[derive(Clone)]
pub struct Turn<'a> {
    pub class: &'a str,
    pub case: Case,
    pub guards: Vec<Guard>,
    pub effect: Effect,
}

pub struct Writer {
    pub backend: &'static dyn Backend,
    /// Whose rules are being written.
    interface: String,
    pub link: LinkFacts,
    pub mask: u32,
    /// Long lists of addresses become sets. A saved firewall then needs them, so only a policy with `sets` asks for it.
    pub makes_sets: bool,
    /// With their ids; none for frames, which come from no socket.
    pub cgroups: BTreeMap<Cgroup, Option<u64>>,
    tables: Vec<Table>,
    rulesets: BTreeMap<Table, Ruleset>,
}

impl Writer {
    pub fn new(backend: &'static dyn Backend, tables: Vec<Table>, mask: u32) -> Self {
        Self {
            backend,
            interface: String::new(),
            link: LinkFacts::default(),
            mask,
            makes_sets: false,
            cgroups: BTreeMap::new(),
            tables,
            rulesets: BTreeMap::new(),
        }
    }

    pub fn turn_to(&mut self, interface: &str, link: &LinkFacts) {
        (self.interface, self.link) = (interface.into(), link.clone());
    }

    pub fn is_for_frames(&self) -> bool {
        self.tables == [Table::Bridge]
    }

    /// Of the interface and its uppers, those whose frames pass the test.
    pub fn names_with_tags(&self, test: &Test) -> Values {
        let passes = |name: &&String| test.holds(self.link.tags.get(*name).and_then(|tags| vlan::value(tags)));
        super::by_names([&self.interface].into_iter().chain(&self.link.uppers).filter(passes), self.backend)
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
        self.bits_are(Mark::Packet, value)
    }

    pub fn bits_are(&self, of: Mark, value: u32) -> Guard {
        Guard::Mark { of, bits: Masked { value, mask: self.mask }, negated: false }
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
            // Mostly neither mark has other bits.
            let only_ours = |of| Guard::Mark { of, bits: Masked { value: 0, mask: !ours }, negated: false };
            let whole = vec![Effect::CopyMark { to, read: u32::MAX, cleared: u32::MAX }, Effect::Return];
            for table in self.tables.clone() {
                let guards = vec![only_ours(of), only_ours(to)];
                self.chain(table, &helper).push(Rule { guards, effects: whole.clone(), ..Rule::default() });
            }
            let bits = (0..32).map(|bit| 1 << bit).filter(|bit| ours & bit != 0);
            for bits in bits.flat_map(|mask| [mask, 0].map(|value| Masked { value, mask })) {
                self.when(&helper, &[Guard::Mark { of, bits, negated: false }], Effect::SetMark(to, bits));
            }
        }
        self.when(chain, guards, Effect::Jump(helper));
    }

    fn chain(&mut self, table: Table, name: &str) -> &mut Vec<Rule> {
        Arc::make_mut(self.rulesets.entry(table).or_default().chains.entry(name.into()).or_default())
    }

    pub fn has_rules(&self) -> bool {
        !self.rulesets.is_empty()
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.rulesets.values().any(|ruleset| ruleset.chains.contains_key(name))
    }

    pub fn always(&mut self, chain: &str, effect: Effect) {
        self.when(chain, &[], effect);
    }

    pub fn when(&mut self, chain: &str, guards: &[Guard], effect: Effect) {
        self.rule(chain, &Case::ANY, guards, effect, None);
    }

    /// For a case with no lists.
    pub fn rule(&mut self, chain: &str, case: &Case, guards: &[Guard], effect: Effect, class: Option<&str>) {
        let rule =
            Rule { guards: guards.into(), effects: vec![effect], comment: class.map(comment), ..Rule::default() };
        for table in self.tables.clone() {
            let cases = self.in_table(case, table);
            self.chain(table, chain).extend(cases.into_iter().map(|case| Rule { case, ..rule.clone() }));
        }
    }

    fn in_table(&self, case: &Case, table: Table) -> Vec<Case> {
        table.family().map_or_else(|| lists::by_family(case, self.backend), |only| Vec::from_iter(case.within(only)))
    }

    /// Ends the chain with rules that leave a packet with the effect of the first turn that it matches.
    pub fn first_of(&mut self, chain: &str, turns: Vec<Turn>) {
        for table in self.tables.clone() {
            let (mut rules, mut list_levels) = (Vec::new(), 0);
            for Turn { class, case, guards, effect } in &turns {
                // On a bridge this would switch connection tracking on.
                let is_possible = |_: &Case| table != Table::Bridge || case.test(Field::ConnBytes).is_none();
                for case in self.in_table(case, table).into_iter().filter(is_possible).flat_map(lists::by_layers) {
                    let (case, guards) = self.with_sets(table, case, guards);
                    let stages = lists::stages(&case, self.backend);
                    let lists = stages.lists.len();
                    list_levels =
                        list_levels.max(lists + usize::from(stages.needs_chains()) + LIST_LEVELS * lists.min(2));
                    let effects = vec![self.through_chains(table, &stages, effect.clone())];
                    let rule = Rule { guards, effects, comment: Some(comment(class)), ..Rule::default() };
                    let copies = std::iter::repeat_n(rule, stages.head.len());
                    rules.extend(stages.head.into_iter().zip(copies).map(|(case, rule)| Rule { case, ..rule }));
                }
            }
            let arranged = self.arranged(table, rules, MOST_LEVELS.saturating_sub(list_levels));
            self.chain(table, chain).extend(arranged);
        }
    }

    pub fn add_set(&mut self, table: Table, name: String, set: AddressSet) {
        let holder = if table == Table::Bridge { table } else { self.abilities().set_table };
        self.rulesets.entry(holder).or_default().sets.insert(name, set);
    }

    /// Each set is named after its addresses, so that a rule changes over to a whole new one.
    fn with_sets(&mut self, table: Table, mut case: Case, guards: &[Guard]) -> (Case, Vec<Guard>) {
        let mut guards = guards.to_vec();
        for field in [Field::Src, Field::Dst].into_iter().filter(|_| self.makes_sets).collect::<Vec<_>>() {
            let long = case.test(field).filter(|test| test.values.intervals().len() > LONGEST_IN_RULES);
            let Some(((test, family), all)) = long.zip(case.family()).zip(field.domain(case.family())) else {
                continue;
            };
            let values = if test.negated { Values::from(all).without(&test.values) } else { test.values.clone() };
            let mix = |digest: u64, bound: u128| names::mix(names::mix(digest ^ bound as u64) ^ (bound >> 64) as u64);
            let digest =
                values.intervals().iter().fold(family as u64, |digest, (low, high)| mix(mix(digest, *low), *high));
            let elements = values.blocks().filter_map(|block| Some((syntax::network(family, block)?, Element::Member)));
            let set = names::hashed_chain(&self.interface, SET_ROLE, digest >> 16);
            self.add_set(
                table,
                set.clone(),
                AddressSet { is_open: false, elements: elements.collect(), ..AddressSet::open(family) },
            );
            guards.push(Guard::InSet(Probe { set, field, cut: None }));
            case = case.ignoring(field);
        }
        (case, guards)
    }

    fn arranged(&mut self, table: Table, rules: Vec<Rule>, levels: usize) -> Vec<Rule> {
        let backend = self.backend;
        Arranger { backend, chain: &mut |rules| self.chain_of(table, TREE_ROLE, rules) }.arrange(rules, levels)
    }

    /// What the head's rules do, so that `effect` meets the packets that pass the other stages.
    fn through_chains(&mut self, table: Table, stages: &Stages, mut effect: Effect) -> Effect {
        let rules = |cases: &[Case], effect: &Effect| {
            let rule = |case: &Case| Rule { case: case.clone(), effects: vec![effect.clone()], ..Rule::default() };
            Vec::from_iter(cases.iter().map(rule))
        };
        let everything = [self.in_table(&Case::ANY, table)];
        let lists = if stages.lists.is_empty() && stages.needs_chains() { &everything } else { &stages.lists[..] };
        for (place, list) in lists.iter().enumerate().rev() {
            let exceptions = if place == 0 { rules(&stages.exceptions, &Effect::Return) } else { Vec::new() };
            let list =
                self.arranged(table, rules(list, &effect), if place + 2 < lists.len() { 0 } else { LIST_LEVELS });
            let name = self.chain_of(table, LIST_ROLE, [exceptions, list].concat());
            effect = if place == 0 { Effect::Jump(name) } else { Effect::Goto(name) };
        }
        effect
    }

    /// Named after its rules, so that an edit elsewhere leaves it alone.
    fn chain_of(&mut self, table: Table, role: char, rules: Vec<Rule>) -> String {
        let mut digest = names::hash(&Vec::from_iter(rules.iter().map(|rule| self.backend.spell_rule(rule))).concat());
        loop {
            let name = names::hashed_chain(&self.interface, role, digest);
            let chain = self.chain(table, &name);
            if chain.is_empty() || *chain == rules {
                *chain = rules;
                return name;
            }
            digest += 1;
        }
    }

    /// Sends the packets on one of those paths at a netfilter hook to `chain`, by way of the one chain that
    /// all interfaces share there.
    pub fn hook(&mut self, hook: &str, paths: &Case, chain: &str) {
        let shared = format!("{CHAIN_PREFIX}{hook}");
        if !self.has_chain(&shared) {
            for table in &self.tables {
                self.rulesets.entry(*table).or_default().inlets.push(self.backend.inlet(*table, hook, &shared));
            }
        }
        let each = |paths: Vec<Case>, side| match paths.first().and_then(|path| path.required(side)) {
            Some(names) => {
                let names = interfaces::outline(names).into_iter();
                names.flat_map(|name| paths.iter().filter_map(move |path| path.clone().and(side, name))).collect()
            }
            None => paths.clone(),
        };
        for path in [Field::From, Field::To].into_iter().fold(vec![paths.clone()], each) {
            self.rule(&shared, &path, &[], Effect::Jump(chain.into()), None);
        }
    }
}

/// With all but plain characters replaced.
fn comment(class: &str) -> String {
    class.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect()
}
