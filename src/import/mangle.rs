//! Runs someone else's mangle rules on every packet at once.
//!
//! Rules see a connection's first packet, then its replies, then a later packet; what the first
//! two leave in the connection's mark is how most scripts classify the rest. Cases always describe
//! the packet on its way out.

use std::collections::{BTreeMap, HashMap};

use super::decisions::{Condition, Decisions};
use super::rule::{Masked, Rule, Target, Test};
use super::{Live, Notes, cases, iptables};
use crate::model::names::CHAIN_PREFIX;
use crate::model::{Handle, Table};
use crate::policy::{Case, Family, TcpKind};

/// Chains that call each other can multiply without end.
const MOST_RULES_RUN: usize = 200_000;
/// The `level` of a packet in a built-in chain.
const TOP: u16 = 2;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Marks {
    pub packet: u32,
    pub connection: u32,
    /// The class that CLASSIFY chose.
    pub priority: u32,
    /// A chain's rules act on the packets at its level. Leaving it lowers the level by one.
    level: u16,
}

impl Marks {
    pub fn of_packet(packet: u32) -> Self {
        Self { packet, ..Self::default() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    First,
    Reply,
    Later,
}

type Chains<'a> = BTreeMap<&'a str, Vec<(&'a str, Rule)>>;

pub struct Outcome {
    pub decisions: Decisions<Marks>,
    /// The comments of the rules that set each mark, and each class.
    pub mark_comments: HashMap<u32, Vec<String>>,
    pub class_comments: HashMap<Handle, Vec<String>>,
}

pub fn run(live: &Live, family: Family, notes: &mut Notes) -> Outcome {
    let table = [Table::Iptables, Table::Ip6tables][family as usize];
    let tables: Vec<Chains> = (live.firewall.mangle.iter().filter(|(own, _)| *own == table))
        .map(|(_, ruleset)| {
            let chains = ruleset.chains.iter().filter(|(name, _)| !name.starts_with(CHAIN_PREFIX));
            chains
                .map(|(name, rules)| {
                    (name.as_str(), rules.iter().map(|text| (text.as_str(), iptables::parse(text))).collect())
                })
                .collect()
        })
        .collect();
    let rules = || tables.iter().flat_map(|chains| chains.values().flatten()).map(|(_, rule)| rule);
    let saves = rules().any(|rule| matches!(rule.target, Target::Save { .. }));
    let remembers = saves || rules().any(|rule| matches!(rule.target, Target::ConnectionMark(_)));

    let mut runner = Runner {
        live,
        notes,
        program: table.name(),
        decisions: Decisions::new(cases::of_family(family), Marks::default()),
        pass: Pass::Later,
        hook: "",
        saves,
        rules_run: 0,
    };
    for pass in if remembers { &[Pass::First, Pass::Reply, Pass::Later][..] } else { &[Pass::Later] } {
        runner.pass = *pass;
        runner.decisions.update(|marks| Marks { connection: marks.connection, ..Marks::default() });
        runner.decisions.tidy();
        let hooks = ["PREROUTING", "FORWARD", if *pass == Pass::Reply { "INPUT" } else { "OUTPUT" }, "POSTROUTING"];
        for (hook, chains) in hooks.into_iter().flat_map(|hook| tables.iter().map(move |chains| (hook, chains))) {
            runner.hook = hook;
            runner.decisions.update(|marks| Marks { level: TOP, ..marks });
            runner.chain(chains, hook, TOP);
        }
    }
    runner.decisions.update(|marks| Marks { level: 0, ..marks });
    runner.decisions.overflowed |= runner.rules_run > MOST_RULES_RUN;

    let mut outcome =
        Outcome { decisions: runner.decisions, mark_comments: HashMap::new(), class_comments: HashMap::new() };
    for (target, comment) in rules().filter_map(|rule| Some((&rule.target, rule.comment.clone()?))) {
        match target {
            Target::Mark(mark) | Target::ConnectionMark(mark) => {
                outcome.mark_comments.entry(mark.value).or_default().push(comment)
            }
            Target::Classify(class) => outcome.class_comments.entry(*class).or_default().push(comment),
            _ => {}
        }
    }
    outcome
}

struct Runner<'a> {
    live: &'a Live<'a>,
    notes: &'a mut Notes,
    program: &'static str,
    decisions: Decisions<Marks>,
    pass: Pass,
    hook: &'static str,
    /// Whether any rule copies a packet's mark to its connection.
    saves: bool,
    rules_run: usize,
}

/// A rule's tests, for one pass.
struct Question {
    condition: Condition,
    /// Each with whether it is the connection's mark, and whether it must hold.
    marks: Vec<(Masked, bool, bool)>,
}

impl Runner<'_> {
    fn chain(&mut self, chains: &Chains, name: &str, level: u16) {
        for (text, rule) in chains.get(name).into_iter().flatten() {
            self.rules_run += 1;
            let matters = match &rule.target {
                Target::Jump(chain) | Target::Goto(chain) => chains.contains_key(chain.as_str()),
                target => *target != Target::None,
            };
            let is_reached = self.decisions.entries.iter().any(|(_, marks)| marks.level == level);
            if !is_reached || self.rules_run > MOST_RULES_RUN {
                break;
            }
            match matters.then(|| self.question(rule)) {
                Some(Ok(Some(question))) => self.rule(chains, rule, &question, level),
                Some(Err(why)) => self.notes.add(format!("left out, since {why}: {} -A {name} {text}", self.program)),
                _ => {}
            }
        }
        self.decisions.update(|marks| if marks.level == level { Marks { level: level - 1, ..marks } } else { marks });
    }

    fn rule(&mut self, chains: &Chains, rule: &Rule, question: &Question, level: u16) {
        let effect = |old: Marks| {
            let holds = |(test, is_connection, wanted): &(Masked, bool, bool)| {
                test.holds(if *is_connection { old.connection } else { old.packet }) == *wanted
            };
            match rule.target {
                _ if old.level != level || !question.marks.iter().all(holds) => old,
                Target::Mark(mark) => Marks { packet: mark.set_in(old.packet), ..old },
                Target::ConnectionMark(mark) => Marks { connection: mark.set_in(old.connection), ..old },
                Target::Save { from, to } => Marks { connection: old.connection & !to ^ old.packet & from, ..old },
                Target::Restore { from, to } => Marks { packet: old.packet & !to ^ old.connection & from, ..old },
                Target::Classify(class) => Marks { priority: class.into(), ..old },
                Target::Jump(_) | Target::Goto(_) => Marks { level: level + 2, ..old },
                Target::Return => Marks { level: level - 1, ..old },
                Target::Accept => Marks { level: 0, ..old },
                _ => old,
            }
        };
        let concerned = self.decisions.apply(&question.condition, effect);
        match &rule.target {
            Target::Jump(chain) | Target::Goto(chain) if level < u16::MAX / 2 => {
                self.chain(chains, chain, level + 2);
                let after = if matches!(rule.target, Target::Jump(_)) { level } else { level - 1 };
                self.decisions
                    .update(|marks| if marks.level == level + 1 { Marks { level: after, ..marks } } else { marks });
            }
            Target::Mark(_) | Target::ConnectionMark(_) | Target::Classify(_) if self.pass != Pass::Reply => {
                self.note_widening(&concerned);
            }
            _ => {}
        }
        if let Some(inexact) = rule.inexact.filter(|_| self.pass == Pass::Later && !concerned.is_empty()) {
            self.notes.add(inexact);
        }
    }

    /// A policy cannot tell local packets from forwarded ones, except by `user` and `from`.
    fn note_widening(&mut self, concerned: &[Case]) {
        let is_wider = concerned.iter().any(|case| case.user.is_none() && case.from.is_none());
        let (was, also) = match self.hook {
            "OUTPUT" if is_wider => ("this machine's own", "forwarded ones"),
            "PREROUTING" | "FORWARD" if is_wider => ("forwarded", "this machine's own"),
            _ => return,
        };
        self.notes.add(format!("the rules in {} saw only {was} packets, and their matches take {also} too", self.hook));
    }

    /// `Ok(None)` for a rule that none of this pass's packets meet.
    fn question(&self, rule: &Rule) -> Result<Option<Question>, String> {
        let mut question = Question { condition: Condition::any_of(vec![Case::default()]), marks: Vec::new() };
        let (mut obstacle, mut opens) = (None, false);
        for (test, negated) in &rule.tests {
            let cases = match test {
                Test::Packet(cases) => cases.iter().filter_map(|case| self.seen(case, &mut opens)).collect(),
                Test::In(pattern) | Test::Out(pattern) => self.interfaces(pattern, matches!(test, Test::In(_))),
                Test::Mark(mark) | Test::ConnectionMark(mark) => {
                    question.marks.push((*mark, matches!(test, Test::ConnectionMark(_)), !negated));
                    continue;
                }
                Test::State { first, later } => {
                    let (first, later) = (first != negated, later != negated);
                    opens |= first && !later;
                    match self.pass {
                        Pass::First if !first => return Ok(None),
                        Pass::Reply | Pass::Later if !first && !later => return Ok(None),
                        Pass::Later
                            if !later
                                && !self.saves
                                && matches!(rule.target, Target::Mark(_) | Target::Classify(_)) =>
                        {
                            obstacle = Some("it classifies only a connection's first packet".into());
                        }
                        Pass::Later if !later => return Ok(None),
                        _ => {}
                    }
                    continue;
                }
                Test::Unknown(name) => {
                    obstacle.get_or_insert(format!("no key of a policy does what `{name}` does here"));
                    continue;
                }
            };
            match negated {
                true => question.condition.unless.extend(cases),
                false => question.condition.holds = cases::product(&question.condition.holds, &cases),
            }
        }

        let Condition { holds, unless } = &mut question.condition;
        holds.retain(|case| !unless.iter().any(|exception| exception.covers(case)));
        if self.pass == Pass::Reply && opens && !holds.is_empty() {
            // A rule for a port is for a service that others connect to, so its answers are in the
            // connection. Without a port, nothing tells those connections from ours.
            holds.retain(|case| !case.sport.is_empty());
            let is_for_inbound = rule.tests.iter().any(|test| matches!(test, (Test::In(_), false)));
            if holds.is_empty() && is_for_inbound {
                return Err("a policy cannot tell who opened a connection".into());
            }
        }
        match (obstacle, &rule.target) {
            _ if holds.is_empty() => Ok(None),
            (_, Target::Unknown(target)) => Err(format!("a policy cannot do `{target}`")),
            (_, Target::LookUp { .. }) => Err("a policy cannot name an ipset".into()),
            (Some(obstacle), _) => Err(obstacle),
            _ => Ok(Some(question)),
        }
    }

    /// What a test asks of the packet on its way out. Sets `opens` for one that wants a SYN.
    fn seen(&self, case: &Case, opens: &mut bool) -> Option<Case> {
        *opens |= case.tcp == Some(TcpKind::Syn);
        match self.pass {
            Pass::Later => Some(case.clone()),
            _ if case.tcp == Some(TcpKind::Ack) => None,
            Pass::First => case.conn_bytes.is_none().then(|| Case { tcp: None, ..case.clone() }),
            // A reply's size, DSCP and owner say nothing of the packets that go out.
            Pass::Reply => {
                let case = Case { tcp: None, ..case.reversed() };
                case.uplink_only_key().is_none().then_some(case)
            }
        }
    }

    /// The packets that come in, or go out, by an interface of this name.
    fn interfaces(&self, pattern: &str, is_incoming: bool) -> Vec<Case> {
        let fits = |name: &str| pattern.strip_suffix('+').map_or(name == pattern, |start| name.starts_with(start));
        if is_incoming == (self.pass == Pass::Reply) {
            return Vec::from_iter(fits(self.live.interface).then(Case::default));
        }
        let mut names: Vec<&str> = self.live.links.keys().map(String::as_str).filter(|name| fits(name)).collect();
        names.extend((names.is_empty() && !pattern.ends_with('+')).then_some(pattern));
        let others = names.into_iter().filter(|name| *name != self.live.interface && *name != "lo");
        others.map(|name| Case { from: Some(name.into()), ..Case::default() }).collect()
    }
}
