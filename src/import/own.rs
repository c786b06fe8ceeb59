//! The matches of a tree that qosctl installed, read back from its rules.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::chains::OwnChains;
use super::draft::{ClassDraft, PolicyDraft, SectionDraft};
use super::{Live, Notes, Place, hosts, order};
use crate::firewall;
use crate::matching::{Case, Field, Item, Reach, SetId, Syntax, Values};
use crate::model::names::{self, DEFAULT_MINOR, EACH_PACKET_PRIO, UNSEEN_PRIO};
use crate::model::{
    Block, Classifier, Direction, Effect, Element, FilterSlot, Guard, Mark, Masked, Probe, Rule, Table,
};
use crate::policy::Reason;

/// With no records, more cases than this are not compared in pairs to put their classes in order.
const MOST_COMPARED: usize = 2000;

pub fn has_rules(live: &Live, table: Table) -> bool {
    has_chain(live, table, "OUT") || has_chain(live, table, "VIA")
}

fn has_chain(live: &Live, table: Table, role: &str) -> bool {
    let name = names::chain(live.interface, role);
    live.state.firewall.get(&table).is_some_and(|ruleset| ruleset.chains.contains_key(&name))
}

/// Gives the classes their matches, marks and order. Returns the mark mask, if any rule shows it.
pub fn classify(section: &mut SectionDraft, place: &Place, live: &Live, notes: &mut Notes) -> Option<u32> {
    let labels = live.labels.iter().filter(|tree| tree.device == place.device).flat_map(|tree| tree.classes.iter());
    let mut reader = RuleReader {
        live,
        recorded_order: labels.zip(0..).map(|(label, rank)| (label.minor, rank)).collect(),
        classes_by_mark: HashMap::new(),
        comments: HashMap::new(),
        mask: None,
    };
    for filter in super::tree::scheduler(&place.root).filters.values() {
        if let Classifier::Fw { entries, mask } = &filter.classifier {
            reader.mask = Some(*mask);
            reader
                .classes_by_mark
                .extend(entries.iter().filter_map(|(mark, verdict)| Some((*mark, verdict.class?.minor))));
        }
    }
    let tables =
        Vec::from_iter(Table::ALL.into_iter().filter(|table| *table != Table::Bridge && has_rules(live, *table)));
    let tables = Vec::from_iter(
        tables.iter().copied().filter(|table| Some(table.kind()) == tables.last().map(|last| last.kind())),
    );
    let mut list = Vec::new();
    for table in &tables {
        let own = match place.direction {
            Direction::Downlink => reader.list(*table, "DOWN", notes),
            Direction::Uplink => reader.uplink(*table, notes),
        };
        // With no ip6tables there is no IPv6 to tell apart.
        let widened = |(case, minor): (Case, u16)| match tables == [Table::Iptables] && !case.has_address() {
            true => (case.ignoring(Field::Family), minor),
            false => (case, minor),
        };
        list.extend(own.into_iter().map(widened));
    }
    list.extend(subscribers(place.direction, live, notes));
    if let Some(recorded) = reader.beyond_rules(place, notes) {
        list = recorded;
    }
    reader.fill(section, list);
    reader.mask
}

fn subscribers(direction: Direction, live: &Live, notes: &mut Notes) -> List {
    let Some(directory) = live.state.directories.get(&names::directory(live.interface, direction, false)) else {
        return List::new();
    };
    notes.add("the subscribers are written out as classes, with their guarantees as scaled, and would take rules");
    let field = if direction == Direction::Uplink { Field::Src } else { Field::Dst };
    let case = |&Block(first, last, class)| {
        let [first, last] = [first, last].map(|address: IpAddr| Item::network(address.into()));
        Some((Case::of_family(first.family?).and(field, Values::from((first.low, last.low)))?, class.minor))
    };
    directory.blocks.iter().filter_map(case).collect()
}

/// Only the record tells which class a DSCP is for, and which domains a set is.
pub fn add_dscps_and_sets(draft: &mut PolicyDraft, live: &Live, notes: &mut Notes) {
    let Some(policy) = live.recorded else {
        let sets_dscp = |role: &str| live.state.firewall.keys().any(|table| has_chain(live, *table, role));
        if ["UPDSCP", "INDSCP", "VIADSCP"].into_iter().any(sets_dscp) {
            notes.add("`set_dscp` and `wash` are left out, since there is no record of the policy");
        }
        return;
    };
    let set = |(id, _, domains): (SetId, _, &[String])| match domains {
        [] => (id.name(), "{external: true}".into()),
        _ => (id.name(), format!("{{domains: [{}]}}", domains.join(", "))),
    };
    draft.sets = policy.sets.open().map(set).collect();
    for (draft, section) in
        draft.sections.iter_mut().filter_map(|draft| policy.section(draft.direction).map(|section| (draft, section)))
    {
        let dscps =
            HashMap::<_, _>::from_iter(section.classes.iter().filter_map(|class| Some((&class.name, class.set_dscp?))));
        draft.wash = section.wash;
        draft.for_each(|class| {
            _ = dscps.get(&class.name).map(|dscp| class.give("set_dscp", Syntax::Dscp.show(Item::one(*dscp))))
        });
    }
}

struct RuleReader<'a> {
    live: &'a Live<'a>,
    /// By minor. Only the journal knows the order of classes that no packet could confuse.
    recorded_order: HashMap<u16, usize>,
    classes_by_mark: HashMap<u32, u16>,
    /// By minor: the class's name as a rule's comment has it.
    comments: HashMap<u16, String>,
    mask: Option<u32>,
}

/// Cases with their classes' minors, in first-match order. One that tests the mark is the user's firewall's.
type List = Vec<(Case, u16)>;

impl<'a> RuleReader<'a> {
    fn chains(&self, table: Table) -> OwnChains<'a> {
        OwnChains(&self.live.state.firewall[&table].chains)
    }

    fn rules(&self, table: Table, role: &str) -> Vec<&'a Rule> {
        let (chains, name) = (self.chains(table), names::chain(self.live.interface, role));
        let is_part = |rule: &Rule, next: &str| rule.comment.is_none() && !names::has_role(next, names::LIST_ROLE);
        chains.0.get_key_value(&name).map(|(name, _)| chains.flattened(name, &is_part)).unwrap_or_default()
    }

    /// Programs are not read back, and a rule has a VLAN's name for its tag. Only the journal has those matches.
    fn beyond_rules(&self, place: &Place, notes: &mut Notes) -> Option<List> {
        let Some(section) = self.live.recorded.and_then(|policy| policy.section(place.direction)) else {
            let filters = &super::tree::scheduler(&place.root).filters;
            let is_alone = !self.live.state.firewall.keys().any(|table| has_chain(self.live, *table, "DOWN"));
            let has = |prio| filters.contains_key(&FilterSlot::at(prio));
            if has(EACH_PACKET_PRIO) || (has(UNSEEN_PRIO) && is_alone && place.redirect.is_some()) {
                notes.add(format!("{}: the matches in its bpf filters are left out", place.direction));
            }
            return None;
        };
        let is_in_program =
            |field: Field| section.is_redirected() && (field.facts().reach == Reach::EachPacket || self.mask.is_none());
        let is_carried = |field: Field| section.mirrored && field.facts().reach == Reach::Carried;
        let has_sets = self.live.state.firewall.values().any(|ruleset| !ruleset.sets.is_empty());
        section.test_of(|field| {
            matches!(field, Field::Vlan | Field::Within(_))
                || section.has_tins()
                || is_in_program(field)
                || is_carried(field)
                || (has_sets && !self.live.recorded.is_some_and(|policy| policy.sets.0.is_empty()))
        })?;
        let labels = &self.live.labels.iter().find(|tree| tree.device == place.device)?.classes;
        let choices = section.choices().filter(|choice| !matches!(choice.reason, Reason::Default));
        choices.map(|choice| Some((choice.case.clone(), labels.get(choice.class)?.minor))).collect()
    }

    fn uplink(&mut self, table: Table, notes: &mut Notes) -> List {
        // The first release, on a kernel with no fw filter.
        for rule in self.rules(table, "STEER") {
            if let ([Guard::Mark { bits, .. }], Some(Effect::Classify(class))) = (&rule.guards[..], rule.effect()) {
                self.classes_by_mark.insert(bits.value, class.minor);
            }
        }
        if !has_chain(self.live, table, "UP") {
            return self.list(table, "MARK", notes);
        }
        let list = self.list(table, "UP", notes);
        let minors: HashMap<&String, u16> = self.comments.iter().map(|(minor, name)| (name, *minor)).collect();
        for rule in self.rules(table, "MARK") {
            let found =
                self.chains(table).past_lists(rule).zip(rule.comment.as_ref().and_then(|name| minors.get(name)));
            if let Some(((_, Effect::SetMark(_, bits @ Masked { value: 1.., .. })), minor)) = found {
                self.classes_by_mark.insert(bits.value, *minor);
                self.mask = Some(bits.mask);
            }
        }
        list
    }

    fn class_of(&mut self, bits: Masked) -> Option<u16> {
        self.mask = Some(bits.mask);
        if bits.value == 0 { Some(DEFAULT_MINOR) } else { self.classes_by_mark.get(&bits.value).copied() }
    }

    fn list(&mut self, table: Table, role: &str, notes: &mut Notes) -> List {
        let mut rules = self.rules(table, role);
        // The first release left the chain at the first match; now the last one has the last word.
        let leaves = |rule: &&Rule| match rule.effect() {
            Some(Effect::Return) => rule.comment.is_none(),
            effect => matches!(effect, Some(Effect::LookUp(..))),
        };
        if !rules.iter().any(leaves) {
            rules.reverse();
        }
        let mut list = List::new();
        for rule in rules {
            match self.read(table, rule).filter(|_| rule.is_understood()) {
                Some(found) => list.extend(found),
                None => notes.add(format!(
                    "left out, since import cannot read it: {}: {}",
                    names::chain(self.live.interface, role),
                    rule.listed.as_deref().unwrap_or_default()
                )),
            }
        }
        let mut seen = HashSet::new();
        list.retain(|item| seen.insert(item.clone()));
        // A class's own mark is tested only to leave by it, and takers are tested again in later chains.
        let matched: HashSet<u16> =
            list.iter().filter(|(case, _)| !tests_mark(case)).map(|(_, minor)| *minor).collect();
        list.retain(|(case, minor)| !(tests_mark(case) && matched.contains(minor)));
        list
    }

    fn read(&mut self, table: Table, rule: &'a Rule) -> Option<List> {
        let (case, effect) = self.chains(table).past_lists(rule)?;
        let marked = |bits: &Masked| Case::of(Field::Mark, Values::one(bits.value));
        let (case, guards) = match &rule.guards[..] {
            [Guard::Local { holds, .. }] => (case.and(Field::Local, Values::one(*holds))?, &[][..]),
            guards => (case, guards),
        };
        let (case, minor) = match (effect, guards) {
            (Effect::LookUp(probe, _), _) => return Some(self.members(table, probe)),
            (Effect::Return, [Guard::InSet(_)]) => return Some(List::new()),
            (Effect::Classify(_), []) if rule.comment.is_none() => return Some(List::new()),
            (Effect::Classify(class), []) => (case, class.minor),
            (Effect::Classify(class), [.., Guard::Mark { bits, .. }]) => {
                self.classes_by_mark.insert(bits.value, class.minor);
                (marked(bits), self.class_of(*bits)?)
            }
            (Effect::SetMark(Mark::Packet, bits), []) => (case, self.class_of(*bits)?),
            (Effect::Return, [Guard::Mark { bits, negated: false, .. }]) => (marked(bits), self.class_of(*bits)?),
            (Effect::Return, []) => (case, DEFAULT_MINOR),
            _ => return None,
        };
        self.comments.extend(rule.comment.clone().map(|name| (minor, name)));
        Some(vec![(case, minor)])
    }

    /// The first release looked long runs of addresses up in sets, longest prefixes first.
    fn members(&mut self, table: Table, probe: &Probe) -> List {
        let sets = self.live.state.firewall.get(&firewall::backend(table.kind()).abilities().set_table);
        let elements = sets.and_then(|ruleset| ruleset.sets.get(&probe.set)).into_iter().flat_map(|set| &set.elements);
        let member = |(key, element): (&IpNet, &Element)| {
            let (bits, minor) = match element {
                Element::Goto(chain) => {
                    let Effect::SetMark(_, bits) = self.chains(table).0.get(chain)?.first()?.effect()? else {
                        return None;
                    };
                    (*bits, u16::from_str_radix(chain.rsplit('-').next()?, 16).ok())
                }
                Element::Mark(bits, class) => (*bits, class.map(|class| class.minor)),
                Element::Member | Element::Unknown(_) => return None,
            };
            let minor = self.class_of(bits).or(minor)?;
            Some((IpNet::new(key.addr(), probe.cut.unwrap_or(key.prefix_len())).ok()?, minor))
        };
        let mut members = Vec::from_iter(elements.filter_map(member));
        members.sort_by_key(|(network, _)| Reverse(network.prefix_len()));
        members.into_iter().map(|(network, minor)| (Case::of_network(probe.field, network), minor)).collect()
    }

    fn fill(&self, section: &mut SectionDraft, mut list: List) {
        // Those that the user's firewall chooses, and that no rule places, come after the others.
        let mut marks: HashMap<u16, u32> = self.classes_by_mark.iter().map(|(mark, minor)| (*minor, *mark)).collect();
        // A class can have more marks than its own.
        let labels = self
            .live
            .labels
            .iter()
            .filter(|tree| tree.direction == section.direction)
            .flat_map(|tree| tree.classes.iter());
        let is_live = |(minor, mark): &(u16, u32)| self.classes_by_mark.get(mark) == Some(minor);
        marks.extend(labels.filter_map(|label| Some((label.minor, label.mark?))).filter(is_live));
        let listed: HashSet<u16> = list.iter().map(|(_, minor)| *minor).collect();
        let kept = (["UPKEEP", "DNKEEP"].into_iter())
            .flat_map(|role| self.live.state.firewall.keys().flat_map(move |table| self.rules(*table, role)))
            .filter_map(|rule| if let [Guard::Mark { bits, .. }] = rule.guards[..] { Some(bits.value) } else { None });
        let takers = kept.filter_map(|mark| Some((mark, *self.classes_by_mark.get(&mark)?)));
        let unplaced = takers.filter(|(_, minor)| !listed.contains(minor));
        list.extend(unplaced.map(|(mark, minor)| (Case::of(Field::Mark, Values::one(mark)), minor)));

        let is_recorded = section.leaves().iter().all(|class| self.recorded_order.contains_key(&class.minor));
        let met: HashMap<u16, usize> =
            list.iter().enumerate().rev().map(|(place, (_, minor))| (*minor, place)).collect();
        let ranks = if is_recorded { &self.recorded_order } else { &met };
        let rank = |class: &ClassDraft| {
            let ranks = class.with_descendants().into_iter().filter_map(|class| ranks.get(&class.minor).copied());
            ranks.min().unwrap_or(usize::MAX)
        };
        section.classes.sort_by_cached_key(rank);
        section.for_each(|class| class.children.sort_by_cached_key(rank));
        if !is_recorded && list.len() <= MOST_COMPARED {
            order::sort_classes(section, &list);
        }

        let mut own: HashMap<u16, Vec<Case>> = HashMap::new();
        list.into_iter().for_each(|(case, minor)| own.entry(minor).or_default().push(case));
        let mut names: HashSet<String> = section.all().iter().map(|class| class.name.clone()).collect();
        section.for_each(|class| {
            let comment = self.comments.get(&class.minor).filter(|_| !class.is_named);
            if let Some(name) = comment.filter(|name| names.insert(name.to_string())) {
                (class.name, class.is_named) = (name.clone(), true);
            }
            class.mark = marks.get(&class.minor).copied();
            let cases = own.remove(&class.minor).unwrap_or_default();
            match class.mark.filter(|_| cases.iter().any(tests_mark)) {
                Some(mark) => _ = class.give_mark(mark),
                None => class.cases = Case::joined(cases),
            }
        });
        let (direction, default) = (section.direction, section.default);
        section.for_each(|class| {
            if class.children.iter().all(|child| child.minor != default) {
                hosts::fold(class, direction);
            }
        });
    }
}

fn tests_mark(case: &Case) -> bool {
    case.test(Field::Mark).is_some()
}
