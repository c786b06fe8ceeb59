//! The matches of a tree that qosctl installed, read back from its rules and sets. They come out
//! in the rules' order, so that they compile to the same rules again.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use ipnet::IpNet;

use super::draft::{ClassDraft, SectionDraft};
use super::families::{self, Step};
use super::rule::{self, Rule, Target, Test};
use super::{Live, Notes, Place, cases, hosts, iptables, nft};
use crate::model::names::{self, DEFAULT_MINOR};
use crate::model::{Classifier, Direction, Table};
use crate::policy::{Case, parse_network};

pub fn has_rules(live: &Live, table: Table) -> bool {
    live.state
        .firewall
        .get(&table)
        .is_some_and(|ruleset| ruleset.chains.contains_key(&names::chain(live.interface, "OUT")))
}

/// Gives the classes their matches, marks and order. Returns the mark mask, if any rule shows it.
pub fn classify(section: &mut SectionDraft, place: &Place, live: &Live, notes: &mut Notes) -> Option<u32> {
    let labels = live.labels.iter().filter(|tree| tree.device == place.device).flat_map(|tree| &tree.classes);
    let mut reader = Reader {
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
    let tables = [Table::Nft, Table::Iptables, Table::Ip6tables].map(|table| has_rules(live, table).then_some(table));
    let table = tables.into_iter().flatten().next();
    if let Some(table) = table.filter(|_| place.direction == Direction::Uplink) {
        reader.learn_steering(table);
    }

    let chain = names::chain(live.interface, if place.direction == Direction::Uplink { "UP" } else { "DOWN" });
    let steps = match table {
        Some(Table::Nft) => families::join(reader.steps(Table::Nft, &chain)),
        _ if !has_rules(live, Table::Ip6tables) => reader.steps(Table::Iptables, &chain),
        _ => families::zip(&reader.steps(Table::Iptables, &chain), &reader.steps(Table::Ip6tables, &chain)),
    };
    reader.fill(section, steps);

    let table = table?;
    let texts = live.state.firewall[&table].chains.get(&chain).into_iter().flatten();
    for (text, rule) in texts.zip(reader.rules(table, &chain)) {
        if matches!(rule.target, Target::Mark(_))
            && rule.tests.iter().any(|(test, negated)| *negated || matches!(test, Test::Unknown(_)))
        {
            notes.add(format!("left out, since import cannot read it: {chain}: {text}"));
        }
    }
    let mut clearing =
        ["OUT", "UPKEEP"].into_iter().flat_map(|role| reader.rules(table, &names::chain(live.interface, role)));
    clearing.find_map(|rule| if let Target::Mark(mark) = rule.target { Some(mark.mask) } else { None })
}

struct Reader<'a> {
    live: &'a Live<'a>,
    classes_by_mark: HashMap<u32, u16>,
    /// By minor: the class's name as a rule's comment has it.
    comments: HashMap<u16, String>,
    /// By minor. Only the journal knows the order of classes that a set serves, or no rule.
    recorded_order: HashMap<u16, usize>,
}

impl Reader<'_> {
    fn rules(&self, table: Table, chain: &str) -> Vec<Rule> {
        let texts = self.live.state.firewall.get(&table).and_then(|ruleset| ruleset.chains.get(chain));
        let parse = if table == Table::Nft { nft::parse } else { iptables::parse };
        texts.into_iter().flatten().map(|text| parse(text)).collect()
    }

    /// On a kernel with no fw filter, only these rules tie marks to classes.
    fn learn_steering(&mut self, table: Table) {
        for rule in self.rules(table, &names::chain(self.live.interface, "STEER")) {
            if let ([(Test::Mark(mark), _)], Target::Classify(class)) = (&rule.tests[..], rule.target) {
                self.classes_by_mark.insert(mark.value, class.minor);
            }
        }
    }

    fn class_of(&self, mark: u32) -> Option<u16> {
        if mark == 0 { Some(DEFAULT_MINOR) } else { self.classes_by_mark.get(&mark).copied() }
    }

    fn steps(&mut self, table: Table, chain: &str) -> Vec<Step> {
        let mut steps: Vec<Step> = Vec::new();
        // By the name that a run's sets start with; `None` once its rules have been read instead.
        let mut run: (String, Option<Vec<Step>>) = (String::new(), Some(Vec::new()));
        let mut rules = self.rules(table, chain).into_iter().peekable();
        while let Some(rule) = rules.next() {
            match (&rule.target, &rule.tests[..]) {
                // Both ends are in a run, and a chain has all of it in order.
                (Target::Goto(in_turn), _) if in_turn.len() > chain.len() => {
                    steps.extend(self.in_order(run.1.take()));
                    if run.0 != *in_turn {
                        steps.extend(self.steps(table, in_turn));
                    }
                    run.0 = in_turn.clone();
                }
                (Target::LookUp { set, is_source }, _) => {
                    let number = set.trim_end_matches(|c: char| c.is_ascii_digit() || "-sd".contains(c)).len();
                    let number: String = set[number..].chars().take_while(char::is_ascii_digit).collect();
                    let name = format!("{chain}{number}");
                    if self.rules(table, &name).is_empty() {
                        if run.0 != name {
                            steps.extend(self.in_order(run.1.replace(Vec::new())));
                        }
                        run.1.get_or_insert_default().extend(self.elements(table, set, *is_source));
                        run.0 = name;
                    }
                    if table != Table::Nft {
                        rules.next_if(|rule| rule.target == Target::Return);
                    }
                }
                _ => {
                    steps.extend(self.in_order(run.1.take()));
                    let step = self.step(&rule, steps.last());
                    steps.extend(step);
                }
            }
        }
        steps.extend(self.in_order(run.1));
        steps
    }

    fn step(&mut self, rule: &Rule, previous: Option<&Step>) -> Option<Step> {
        let minor = match (&rule.target, &rule.tests[..]) {
            (Target::Return, [(Test::Mark(mark), false)]) => {
                let minor = self.class_of(mark.value)?;
                return previous.is_none_or(|step| step.minor != minor).then_some(Step { minor, case: None });
            }
            (Target::Mark(mark), _) if mark.value != 0 => self.class_of(mark.value)?,
            (Target::Return, _) => DEFAULT_MINOR,
            _ => return None,
        };
        let case = rule.tests.iter().try_fold(Case::default(), |case, test| match test {
            (Test::Packet(cases), false) => cases::both(&case, cases.first()?),
            (Test::In(name), false) => Some(Case { from: Some(name.clone()), ..case }),
            (Test::Out(name), false) => Some(Case { to: Some(name.clone()), ..case }),
            _ => None,
        })?;
        self.comments.extend(rule.comment.clone().map(|comment| (minor, comment)));
        Some(Step { minor, case: Some(case) })
    }

    fn elements(&mut self, table: Table, set: &str, is_source: bool) -> Vec<Step> {
        let live = self.live;
        let sets = live.state.firewall.get(if table == Table::Nft { &table } else { &Table::Ipset });
        let elements = sets.and_then(|ruleset| ruleset.sets.get(set)).into_iter().flat_map(|set| &set.elements);
        let length = set.rsplit('-').next().and_then(rule::number);
        let step = |(address, value): (&String, &String)| {
            let network = IpNet::new(parse_network(address).ok()?.addr(), length?).ok()?;
            let (mark, minor) = match value.split(' ').collect::<Vec<_>>()[..] {
                ["goto", chain] => {
                    let Target::Mark(mark) = self.rules(table, chain).first()?.target else { return None };
                    (mark.value, u16::from_str_radix(chain.rsplit('-').next()?, 16).ok())
                }
                ["skbmark", mark, ref rest @ ..] => {
                    (rule::masked(mark)?.value, rest.last().and_then(|class| Some(rule::handle(class)?.minor)))
                }
                _ => return None,
            };
            let minor = minor.or(self.class_of(mark))?;
            self.classes_by_mark.extend((mark != 0).then_some((mark, minor)));
            Some(Step { minor, case: Some(cases::of_address(network, is_source)) })
        };
        elements.filter_map(step).collect()
    }

    /// A set has no order, but a prefix can only have come after those inside it.
    fn in_order(&self, steps: Option<Vec<Step>>) -> Vec<Step> {
        let mut steps = steps.unwrap_or_default();
        steps.sort_by_key(|step| {
            let network = step.case.as_ref().and_then(|case| case.src.or(case.dst));
            let span = network.map(|network| (network.broadcast(), Reverse(network.prefix_len())));
            (self.recorded_order.get(&step.minor).copied(), span)
        });
        steps
    }

    fn fill(&self, section: &mut SectionDraft, steps: Vec<Step>) {
        let marks: HashMap<u16, u32> = self.classes_by_mark.iter().map(|(mark, minor)| (*minor, *mark)).collect();
        let mut own: HashMap<u16, (usize, Vec<Option<Case>>)> = HashMap::new();
        for (rank, step) in steps.into_iter().enumerate() {
            own.entry(step.minor).or_insert((rank, Vec::new())).1.push(step.case);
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
            let has_steps = own.contains_key(&class.minor);
            class.cases = own.remove(&class.minor).into_iter().flat_map(|(_, cases)| cases).flatten().collect();
            if let Some(mark) = class.mark.filter(|_| has_steps && class.cases.is_empty()) {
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
