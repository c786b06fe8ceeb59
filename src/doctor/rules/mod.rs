//! Other software's firewall rules, as far as they bear on shaping.

mod iptables;
mod nft;

use std::collections::{BTreeMap, HashSet};

use super::{READ_THE_FIREWALL, Report};
pub use iptables::Backend;

pub const MANGLE_PRIORITY: i32 = -150;

#[derive(Default)]
pub struct Firewall {
    pub tables: Vec<Table>,
    /// The one that plain `iptables` uses.
    pub active: Option<Backend>,
}

#[derive(Default)]
pub struct Table {
    /// Such as `iptables-nft -t mangle` or `nft inet filter`.
    pub place: String,
    /// `None` for a table of nftables' own.
    pub backend: Option<Backend>,
    pub family: String,
    pub name: String,
    pub chains: BTreeMap<String, Chain>,
}

#[derive(Default)]
pub struct Chain {
    /// A base chain's hook, in lower case, and its priority.
    pub base: Option<(String, i32)>,
    pub rules: Vec<Rule>,
}

#[derive(Default)]
pub struct Rule {
    pub text: String,
    pub arrives_by: Option<Interfaces>,
    pub leaves_by: Option<Interfaces>,
    pub is_udp: bool,
    pub marks: Vec<MarkUse>,
    pub target: Target,
}

#[derive(Debug, Default, PartialEq)]
pub enum Target {
    #[default]
    Other,
    Accept,
    Return,
    Jump(String),
    Goto(String),
    /// One of qosctl's chains.
    Ours,
    Flowtable,
}

/// A test of an interface's name. A final `*` stands for any ending.
pub struct Interfaces {
    pub names: Vec<String>,
    pub is_negated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    Packet,
    Connection,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Test,
    Set,
    /// From the other mark.
    Copy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MarkUse {
    pub mark: Mark,
    pub access: Access,
    pub value: u32,
    /// The bits that are compared or changed.
    pub mask: u32,
}

/// What is known of the packets that get as far as a rule, and match it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Path {
    /// They may have come in, or be going out, by the shaped interfaces.
    pub may_arrive: bool,
    pub may_leave: bool,
    pub is_udp: bool,
    /// The base chain has jumped to qosctl's already.
    pub follows_our_jump: bool,
}

/// A rule that packets can reach from one base chain.
pub struct Visit<'a> {
    pub table: &'a Table,
    pub chain: &'a str,
    pub rule: &'a Rule,
    pub hook: &'a str,
    pub priority: i32,
    pub is_in_base_chain: bool,
    pub path: Path,
}

impl Visit<'_> {
    pub fn describe(&self) -> String {
        format!("{}, chain {}: {}", self.table.place, self.chain, self.rule.text)
    }
}

/// With no names, it could be any interface.
fn admits(test: &Option<Interfaces>, names: &[String]) -> bool {
    let Some(test) = test.as_ref().filter(|_| !names.is_empty()) else { return true };
    let fits = |name: &String, pattern: &String| {
        pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
    };
    names.iter().any(|name| test.names.iter().any(|pattern| fits(name, pattern)) != test.is_negated)
}

impl Firewall {
    pub fn read(report: &mut Report) -> Self {
        let mut failures = Vec::new();
        let mut tables = iptables::read(&mut failures);
        tables.extend(nft::read(&tables, &mut failures));
        failures.into_iter().for_each(|failure| report.skip(&READ_THE_FIREWALL, failure.message));
        Self { tables, active: iptables::active() }
    }

    /// Every rule of other software's that a packet can reach.
    pub fn visits<'a>(&'a self, interfaces: &[String]) -> Vec<Visit<'a>> {
        let mut visits = Vec::new();
        for (table, (base, chain)) in
            self.tables.iter().flat_map(|table| table.chains.iter().map(move |chain| (table, chain)))
        {
            let Some((hook, priority)) = &chain.base else { continue };
            let start = Path { may_arrive: true, may_leave: true, is_udp: false, follows_our_jump: false };
            let (mut waiting, mut seen) = (vec![(base, start)], HashSet::new());
            while let Some((name, mut entry)) = waiting.pop() {
                let chain = table.chains.get(name).filter(|_| seen.insert((name, entry)));
                for rule in chain.into_iter().flat_map(|chain| &chain.rules) {
                    let path = Path {
                        may_arrive: entry.may_arrive && admits(&rule.arrives_by, interfaces),
                        may_leave: entry.may_leave && admits(&rule.leaves_by, interfaces),
                        is_udp: entry.is_udp || rule.is_udp,
                        ..entry
                    };
                    match &rule.target {
                        Target::Ours => {
                            entry.follows_our_jump = true;
                            continue;
                        }
                        Target::Jump(next) | Target::Goto(next) => waiting.push((next, path)),
                        _ => {}
                    }
                    let (is_in_base_chain, priority) = (name == base, *priority);
                    visits.push(Visit { table, chain: name, rule, hook, priority, is_in_base_chain, path });
                }
            }
        }
        visits
    }
}

/// Splits at spaces outside double quotes, so that a comment is one word.
fn words(rule: &str) -> Vec<&str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_separator = |c: char| {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        c == ' ' && !is_quoted
    };
    rule.split(is_separator).filter(|word| !word.is_empty()).collect()
}

fn number(word: &str) -> Option<u32> {
    word.strip_prefix("0x").map_or(word.parse(), |hex| u32::from_str_radix(hex, 16)).ok()
}
