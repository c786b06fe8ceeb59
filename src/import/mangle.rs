//! Runs someone else's mangle rules on every packet at once.
//!
//! Rules see a connection's first packet, then its replies, then a later packet; what the first
//! two leave in the connection's mark is how most scripts classify the rest. Cases always describe
//! the packet on its way out.

use std::collections::{BTreeMap, HashMap};

use super::decisions::Decisions;
use super::{Live, Notes};
use crate::matching::{Case, Family, Field, Reach, TcpKind, Test, Values, interfaces};
use crate::model::names::CHAIN_PREFIX;
use crate::model::{Effect, Guard, Handle, Mark, Masked, Rule};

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

type Chains<'a> = BTreeMap<&'a str, &'a [Rule]>;

pub struct Fates {
    pub decisions: Decisions<Marks>,
    /// The comments of the rules that set each mark, and each class.
    pub mark_comments: HashMap<u32, Vec<String>>,
    pub class_comments: HashMap<Handle, Vec<String>>,
}

pub fn run(live: &Live, family: Family, notes: &mut Notes) -> Fates {
    let tables: Vec<Chains> = (live.firewall.iptables("mangle", family))
        .map(|table| {
            let chains = table.chains.iter().filter(|(name, _)| !name.starts_with(CHAIN_PREFIX));
            chains.map(|(name, chain)| (name.as_str(), &chain.rules[..])).collect()
        })
        .collect();
    let rules = || tables.iter().flat_map(|chains| chains.values().copied().flatten());
    let saves = rules().any(|rule| matches!(rule.effect(), Some(Effect::CopyMark { to: Mark::Connection, .. })));
    let remembers = saves || rules().any(|rule| matches!(rule.effect(), Some(Effect::SetMark(Mark::Connection, _))));

    let mut runner = ChainRunner {
        live,
        notes,
        program: family.pick("iptables", "ip6tables"),
        decisions: Decisions::new(Case::of_family(family), Marks::default()),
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
        Fates { decisions: runner.decisions, mark_comments: HashMap::new(), class_comments: HashMap::new() };
    for (target, comment) in rules().filter_map(|rule| Some((rule.effect()?, rule.comment.clone()?))) {
        match target {
            Effect::SetMark(_, mark) => outcome.mark_comments.entry(mark.value).or_default().push(comment),
            Effect::Classify(class) => outcome.class_comments.entry(*class).or_default().push(comment),
            _ => {}
        }
    }
    outcome
}

struct ChainRunner<'a> {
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
struct Condition {
    cases: Vec<Case>,
    /// Each with whether it must hold.
    marks: Vec<(Mark, Masked, bool)>,
}

impl ChainRunner<'_> {
    fn chain(&mut self, chains: &Chains, name: &str, level: u16) {
        for rule in chains.get(name).copied().unwrap_or_default() {
            self.rules_run += 1;
            let matters = rule.effect().is_some_and(|effect| {
                !matches!(effect, Effect::Flowtable | Effect::Zone(_))
                    && effect.chain().is_none_or(|chain| chains.contains_key(chain))
            });
            let is_reached = self.decisions.entries.iter().any(|(_, marks)| marks.level == level);
            if !is_reached || self.rules_run > MOST_RULES_RUN {
                break;
            }
            match matters.then(|| self.question(rule)) {
                Some(Ok(Some(question))) => self.rule(chains, rule, &question, level),
                Some(Err(why)) => self.notes.add(format!(
                    "left out, since {why}: {} -A {name} {}",
                    self.program,
                    rule.listed.as_deref().unwrap_or_default()
                )),
                _ => {}
            }
        }
        self.decisions.update(|marks| if marks.level == level { Marks { level: level - 1, ..marks } } else { marks });
    }

    fn rule(&mut self, chains: &Chains, rule: &Rule, question: &Condition, level: u16) {
        let Some(effect) = rule.effect() else { return };
        let fate = |old: Marks| {
            let holds = |(of, test, wanted): &(Mark, Masked, bool)| {
                test.holds(if *of == Mark::Connection { old.connection } else { old.packet }) == *wanted
            };
            match *effect {
                _ if old.level != level || !question.marks.iter().all(holds) => old,
                Effect::SetMark(Mark::Packet, mark) => Marks { packet: mark.set_in(old.packet), ..old },
                Effect::SetMark(Mark::Connection, mark) => Marks { connection: mark.set_in(old.connection), ..old },
                Effect::CopyMark { to: Mark::Connection, read, cleared } => {
                    Marks { connection: old.connection & !cleared ^ old.packet & read, ..old }
                }
                Effect::CopyMark { to: Mark::Packet, read, cleared } => {
                    Marks { packet: old.packet & !cleared ^ old.connection & read, ..old }
                }
                Effect::Classify(class) => Marks { priority: class.into(), ..old },
                Effect::Jump(_) | Effect::Goto(_) => Marks { level: level + 2, ..old },
                Effect::Return => Marks { level: level - 1, ..old },
                Effect::Accept => Marks { level: 0, ..old },
                _ => old,
            }
        };
        let concerned = self.decisions.apply(&question.cases, fate);
        match effect {
            Effect::Jump(chain) | Effect::Goto(chain) if level < u16::MAX / 2 => {
                self.chain(chains, chain, level + 2);
                let after = if matches!(effect, Effect::Jump(_)) { level } else { level - 1 };
                self.decisions
                    .update(|marks| if marks.level == level + 1 { Marks { level: after, ..marks } } else { marks });
            }
            Effect::SetMark(..) | Effect::Classify(_) if self.pass != Pass::Reply => {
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
        let is_wider = concerned.iter().any(|case| case.required(Field::User).or(case.required(Field::From)).is_none());
        let (was, also) = match self.hook {
            "OUTPUT" if is_wider => ("this machine's own", "forwarded ones"),
            "PREROUTING" | "FORWARD" if is_wider => ("forwarded", "this machine's own"),
            _ => return,
        };
        self.notes.add(format!("the rules in {} saw only {was} packets, and their matches take {also} too", self.hook));
    }

    /// `Ok(None)` for a rule that none of this pass's packets meet.
    fn question(&self, rule: &Rule) -> Result<Option<Condition>, String> {
        let mut question = Condition { cases: vec![rule.case.clone()], marks: Vec::new() };
        let (mut obstacle, mut opens) = (None, rule.case.required(Field::Tcp) == Some(&TcpKind::ANY_SYN.into()));
        let classifies = matches!(rule.effect(), Some(Effect::SetMark(Mark::Packet, _) | Effect::Classify(_)));
        for guard in &rule.guards {
            let guard = match guard {
                Guard::Unconfirmed => &Guard::State { first: true, later: false },
                Guard::Related => &Guard::State { first: false, later: false },
                guard => guard,
            };
            match guard {
                Guard::Unconfirmed | Guard::Related | Guard::Sender { .. } => {}
                Guard::Mark { of, bits, negated } => question.marks.push((*of, *bits, !negated)),
                Guard::EitherPort(ports) => {
                    let at_each_end =
                        |case: &Case| [Field::Sport, Field::Dport].map(|end| case.clone().and(end, ports.clone()));
                    question.cases = question.cases.iter().flat_map(at_each_end).flatten().collect();
                }
                &Guard::State { first, later } => {
                    opens |= first && !later;
                    match self.pass {
                        Pass::First if !first => return Ok(None),
                        Pass::Reply | Pass::Later if !first && !later => return Ok(None),
                        Pass::Later if !later && !self.saves && classifies => {
                            obstacle = Some("it classifies only a connection's first packet".into());
                        }
                        Pass::Later if !later => return Ok(None),
                        _ => {}
                    }
                }
                &Guard::Local { .. } => {
                    obstacle.get_or_insert("no key of a policy does what `-m addrtype` does here".into());
                }
                Guard::InSet(_) => {
                    obstacle.get_or_insert("no key of a policy does what `-m set` does here".into());
                }
                Guard::Unknown(name) => {
                    obstacle.get_or_insert(format!("no key of a policy does what `{name}` does here"));
                }
            }
        }

        question.cases = question.cases.iter().filter_map(|case| self.seen(case)).collect();
        if self.pass == Pass::Reply && opens && !question.cases.is_empty() {
            // A rule for a port is for a service that others connect to, so its answers are in the
            // connection. Without a port, nothing tells those connections from ours.
            question.cases.retain(|case| case.required(Field::Sport).is_some());
            if question.cases.is_empty() && rule.case.required(Field::From).is_some() {
                return Err("a policy cannot tell who opened a connection".into());
            }
        }
        match (obstacle, rule.effect()) {
            _ if question.cases.is_empty() => Ok(None),
            (_, Some(Effect::Unknown(target))) => Err(format!("a policy cannot do `{target}`")),
            (_, Some(Effect::SetDscp(_))) => Err("import does not turn a DSCP rule into `set_dscp`".into()),
            (_, Some(Effect::LookUp(..))) => Err("a policy cannot name an ipset".into()),
            (Some(obstacle), _) => Err(obstacle),
            _ => Ok(Some(question)),
        }
    }

    /// What a rule's tests ask of the packet on its way out.
    fn seen(&self, case: &Case) -> Option<Case> {
        let outgoing = if self.pass == Pass::Reply { case.reversed() } else { case.clone() };
        outgoing.tests().try_fold(Case::ANY, |seen, (field, test)| {
            let known = match (self.pass, field) {
                (_, Field::To) => Some(interfaces::number(self.live.interface)),
                (_, Field::From) => return seen.and(field, self.lan_interfaces(test)),
                (Pass::First | Pass::Reply, Field::Tcp) => Some(TcpKind::Syn as u128),
                (Pass::First, Field::ConnBytes) => Some(0),
                // A reply's size, DSCP and owner say nothing of the packets that go out.
                (Pass::Reply, _) if matches!(field.facts().reach, Reach::Carried | Reach::EachPacket) => None,
                _ => return seen.and(field, test.clone()),
            };
            test.holds(known).then_some(seen)
        })
    }

    /// The test, with each pattern as the names that fit it today.
    fn lan_interfaces(&self, test: &Test) -> Test {
        let present = Values::each(self.live.links.keys().map(|name| interfaces::number(name)));
        let named: Values = test.values.intervals().iter().copied().filter(|(low, high)| low == high).collect();
        let others = Values::each([self.live.interface, "lo"].map(interfaces::number));
        Test { values: test.values.intersect(&present).union(&named).without(&others), ..*test }
    }
}
