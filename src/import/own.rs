//! The matches of a tree that qosctl installed, read back from its rules and sets.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use ipnet::IpNet;

use super::draft::{ClassDraft, SectionDraft};
use super::stages::ListChains;
use super::{Live, Notes, Place, hosts};
use crate::firewall;
use crate::matching::{Case, Family, Field, Item, Values};
use crate::model::names::{self, DEFAULT_MINOR};
use crate::model::{Classifier, Direction, Effect, Element, Guard, Mark, Masked, Probe, Rule, Table};

/// One class's turn in the first-match order, with no cases where it takes what the user marked.
struct FoundTurn {
    minor: u16,
    cases: Vec<Case>,
}

pub fn has_rules(live: &Live, table: Table) -> bool {
    live.state
        .firewall
        .get(&table)
        .is_some_and(|ruleset| ruleset.chains.contains_key(&names::chain(live.interface, "OUT")))
}

/// Gives the classes their matches, marks and order. Returns the mark mask, if any rule shows it.
pub fn classify(section: &mut SectionDraft, place: &Place, live: &Live, notes: &mut Notes) -> Option<u32> {
    let labels = live.labels.iter().filter(|tree| tree.device == place.device).flat_map(|tree| &tree.classes);
    let mut reader = RuleReader {
        live,
        classes_by_mark: HashMap::new(),
        comments: HashMap::new(),
        recorded_order: labels.zip(0..).map(|(label, rank)| (label.minor, rank)).collect(),
    };
    for filter in super::tree::scheduler(place.root).filters.values() {
        if let Classifier::Fw { entries, .. } = &filter.classifier {
            reader
                .classes_by_mark
                .extend(entries.iter().filter_map(|(mark, verdict)| Some((*mark, verdict.class?.minor))));
        }
    }
    let tables = Vec::from_iter(Table::ALL.into_iter().filter(|table| has_rules(live, *table)));
    let tables = Vec::from_iter(
        tables.iter().copied().filter(|table| Some(table.kind()) == tables.last().map(|last| last.kind())),
    );
    if let Some(table) = tables.first().filter(|_| place.direction == Direction::Uplink) {
        reader.learn_steering(*table);
    }
    let chain = names::chain(live.interface, if place.direction == Direction::Uplink { "UP" } else { "DOWN" });
    let mut turns = Vec::new();
    for table in &tables {
        let mut own = reader.turns(*table, &chain, notes);
        // With no ip6tables there is no IPv6 to tell apart.
        let cases = own.iter_mut().flat_map(|turn| &mut turn.cases).filter(|_| tables == [Table::Iptables]);
        cases.filter(|case| !case.has_address()).for_each(|case| *case = case.clone().ignoring(Field::Family));
        turns = interleaved(turns, own);
    }
    reader.fill(section, turns);

    let table = *tables.first()?;
    let mut clearing =
        ["OUT", "UPKEEP"].into_iter().flat_map(|role| reader.rules(table, &names::chain(live.interface, role)));
    clearing.find_map(|rule| Some(mark_set_by(rule)?.mask))
}

fn mark_set_by(rule: &Rule) -> Option<Masked> {
    if let Effect::SetMark(Mark::Packet, bits) = rule.effect()? { Some(*bits) } else { None }
}

/// Two families' turns in one order that agrees with both.
fn interleaved(first: Vec<FoundTurn>, second: Vec<FoundTurn>) -> Vec<FoundTurn> {
    let places: HashMap<u16, usize> = first.iter().enumerate().rev().map(|(place, turn)| (turn.minor, place)).collect();
    let mut next = first.len();
    let mut placed = Vec::from_iter(second.into_iter().rev().map(|turn| {
        next = places.get(&turn.minor).copied().unwrap_or(next);
        (next, turn)
    }));
    placed.reverse();
    placed.extend(first.into_iter().enumerate());
    placed.sort_by_key(|(place, _)| *place);
    placed.into_iter().map(|(_, turn)| turn).collect()
}

struct RuleReader<'a> {
    live: &'a Live<'a>,
    classes_by_mark: HashMap<u32, u16>,
    /// By minor: the class's name as a rule's comment has it.
    comments: HashMap<u16, String>,
    /// By minor. Only the journal knows the order of classes that a set serves, or no rule.
    recorded_order: HashMap<u16, usize>,
}

/// A set's element: its class, the end that it is for, and its prefix.
type Member = (u16, Field, IpNet);

impl<'a> RuleReader<'a> {
    fn rules(&self, table: Table, chain: &str) -> &'a [Rule] {
        self.live.state.firewall.get(&table).and_then(|ruleset| ruleset.chains.get(chain)).map_or(&[], Vec::as_slice)
    }

    /// On a kernel with no fw filter, only these rules tie marks to classes.
    fn learn_steering(&mut self, table: Table) {
        for rule in self.rules(table, &names::chain(self.live.interface, "STEER")) {
            if let ([Guard::Mark { bits, .. }], Some(Effect::Classify(class))) = (&rule.guards[..], rule.effect()) {
                self.classes_by_mark.insert(bits.value, class.minor);
            }
        }
    }

    fn class_of(&self, mark: u32) -> Option<u16> {
        if mark == 0 { Some(DEFAULT_MINOR) } else { self.classes_by_mark.get(&mark).copied() }
    }

    fn turns(&mut self, table: Table, chain: &str, notes: &mut Notes) -> Vec<FoundTurn> {
        // The default class's rules clear the user's mark before they return.
        let says_something = |rule: &&Rule| mark_set_by(rule).is_none_or(|bits| bits.value != 0);
        let rules = Vec::from_iter(self.rules(table, chain).iter().filter(says_something));
        let leaves = |rule: &Rule| rule.guards.is_empty() && rule.effect() == Some(&Effect::Return);
        let run = |rule: &Rule| match (rule.effect(), rule.guards.first()) {
            (Some(Effect::LookUp(probe, _)), _) | (_, Some(Guard::InSet(probe))) => Some(run_number(probe)),
            _ => None,
        };
        let (mut turns, mut marking) = (Vec::new(), Vec::new());
        for alike in rules.chunk_by(|a, b| (leaves(a) && leaves(b)) || (run(a).is_some() && run(a) == run(b))) {
            let rule = alike[0];
            match (run(rule), rule.effect(), &rule.guards[..]) {
                // With both ends in a run, a chain has all of it in order.
                (Some(_), Some(Effect::Goto(in_turn)), _) if in_turn.len() > chain.len() => {
                    turns.extend(self.turns(table, in_turn, notes));
                }
                (Some(_), ..) => turns.extend(self.hashed(table, alike)),
                _ if leaves(rule) => turns.push(self.turn(table, DEFAULT_MINOR, alike)),
                (_, Some(Effect::SetMark(Mark::Packet, _) | Effect::Jump(_)), []) => marking.push(rule),
                (_, Some(leave @ (Effect::Return | Effect::Goto(_))), [Guard::Mark { bits, negated: false, .. }]) => {
                    let minor = if *leave == Effect::Return { self.class_of(bits.value) } else { Some(DEFAULT_MINOR) };
                    let marking = std::mem::take(&mut marking);
                    turns.extend(minor.map(|minor| self.turn(table, minor, &marking)));
                }
                _ => notes.add(format!(
                    "left out, since import cannot read it: {chain}: {}",
                    rule.listed.as_deref().unwrap_or_default()
                )),
            }
        }
        turns
    }

    fn turn(&mut self, table: Table, minor: u16, rules: &[&Rule]) -> FoundTurn {
        self.comments.extend(rules.iter().find_map(|rule| Some((minor, rule.comment.clone()?))));
        let chains =
            ListChains { rules: &self.live.state.firewall[&table].chains, backend: firewall::backend(table.kind()) };
        FoundTurn { minor, cases: chains.cases(rules) }
    }

    /// A set has no order, but a prefix can only have come after those inside it.
    fn hashed(&mut self, table: Table, rules: &[&Rule]) -> Vec<FoundTurn> {
        let probes = rules
            .iter()
            .filter_map(|rule| if let Effect::LookUp(probe, _) = rule.effect()? { Some(probe) } else { None });
        let mut members = Vec::from_iter(probes.flat_map(|probe| self.members(table, probe)));
        members.sort_by_key(|(minor, _, network)| {
            (self.recorded_order.get(minor).copied(), network.broadcast(), Reverse(network.prefix_len()))
        });
        let turn = |members: &[Member]| FoundTurn { minor: members[0].0, cases: as_lists(members) };
        members.chunk_by(|a, b| a.0 == b.0).map(turn).collect()
    }

    fn members(&mut self, table: Table, probe: &Probe) -> Vec<Member> {
        let sets = self.live.state.firewall.get(&firewall::backend(table.kind()).abilities().set_table);
        let elements = sets.and_then(|ruleset| ruleset.sets.get(&probe.set)).into_iter().flat_map(|set| &set.elements);
        let member = |(key, element): (&IpNet, &Element)| {
            let (mark, minor) = match element {
                Element::Goto(chain) => {
                    let minor = u16::from_str_radix(chain.rsplit('-').next()?, 16).ok();
                    (mark_set_by(self.rules(table, chain).first()?)?.value, minor)
                }
                Element::Mark(bits, class) => (bits.value, class.map(|class| class.minor)),
                Element::Member | Element::Unknown(_) => return None,
            };
            let minor = minor.or(self.class_of(mark))?;
            self.classes_by_mark.extend((mark != 0).then_some((mark, minor)));
            Some((minor, probe.field, IpNet::new(key.addr(), probe.cut.unwrap_or(key.prefix_len())).ok()?))
        };
        elements.filter_map(member).collect()
    }

    fn fill(&self, section: &mut SectionDraft, turns: Vec<FoundTurn>) {
        let marks: HashMap<u16, u32> = self.classes_by_mark.iter().map(|(mark, minor)| (*minor, *mark)).collect();
        let mut own: HashMap<u16, (usize, Vec<Case>)> = HashMap::new();
        for (rank, turn) in turns.into_iter().enumerate() {
            own.entry(turn.minor).or_insert((rank, Vec::new())).1.extend(turn.cases);
        }
        let mut ranks: HashMap<u16, usize> = own.iter().map(|(minor, (rank, _))| (*minor, *rank)).collect();
        if section.leaves().iter().all(|class| self.recorded_order.contains_key(&class.minor)) {
            ranks = self.recorded_order.clone();
        }
        let mut names: HashSet<String> = section.all().iter().map(|class| class.name.clone()).collect();
        section.for_each(|class| {
            let comment = self.comments.get(&class.minor).filter(|_| !class.is_named);
            if let Some(name) = comment.filter(|name| names.insert(name.to_string())) {
                (class.name, class.is_named) = (name.clone(), true);
            }
            class.mark = marks.get(&class.minor).copied();
            let has_turn = own.contains_key(&class.minor);
            class.cases = own.remove(&class.minor).into_iter().flat_map(|(_, cases)| cases).collect();
            if let Some(mark) = class.mark.filter(|_| has_turn && class.cases.is_empty()) {
                class.give_mark(mark);
            }
        });
        let rank = |class: &ClassDraft| {
            class
                .with_descendants()
                .iter()
                .filter_map(|class| ranks.get(&class.minor).copied())
                .min()
                .unwrap_or(usize::MAX)
        };
        section.classes.sort_by_cached_key(rank);
        let (direction, default) = (section.direction, section.default);
        section.for_each(|class| {
            class.children.sort_by_cached_key(rank);
            if class.children.iter().all(|child| child.minor != default) {
                hosts::fold(class, direction);
            }
        });
    }
}

/// The sets of one hashed run have its number in their names.
fn run_number(probe: &Probe) -> String {
    let role = probe.set.splitn(3, '-').last().unwrap_or_default();
    role.chars().skip(1).take_while(char::is_ascii_digit).collect()
}

/// One list for each end and family, unless that would join prefixes that were kept apart.
fn as_lists(members: &[Member]) -> Vec<Case> {
    let mut lists: BTreeMap<(Field, Family), Vec<IpNet>> = BTreeMap::new();
    members
        .iter()
        .for_each(|(_, field, network)| lists.entry((*field, Family::of(*network))).or_default().push(*network));
    let cases = |((field, family), networks): ((Field, Family), Vec<IpNet>)| {
        let values: Values = networks.iter().map(|network| Item::network(*network).interval()).collect();
        match values.blocks().count() == networks.len() {
            true => Vec::from_iter(Case::of_family(family).and(field, values)),
            false => networks.into_iter().map(|network| Case::of_network(field, network)).collect(),
        }
    };
    lists.into_iter().flat_map(cases).collect()
}
