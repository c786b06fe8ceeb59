//! YAML to a validated `Policy`. Nothing here knows the kernel or does I/O.

mod case;
mod class;
mod document;
mod expect;
mod grammar;
mod hidden;
mod link;
mod load;
mod marks;
mod match_values;
mod matches;
mod mirror;
mod outline;
mod packet;
mod per_host;
mod queue;
mod rates;
mod reader;
mod schema;
mod section;
pub mod starter;
mod vocabulary;
mod yaml;

use std::collections::BTreeMap;
use std::rc::Rc;

pub use case::{Case, Family, Range, TcpKind};
pub use document::check_interface_name;
pub use expect::{Claim, Expectation};
pub use grammar::{Grammar, Grammars, Scheduler};
pub use link::{Framing, LinkLayer, PRESETS};
pub use load::{ClassNames, Load, Offer};
pub use match_values::{Proto, name_of, parse_network, parse_range, show_network, show_proto};
pub use matches::joined;
pub use packet::Packet;
pub use queue::SET_BY_THE_LINK;
pub use schema::schema;
pub use section::ONLY_CLASS;
pub use vocabulary::{DSCP_NAMES, PROTOCOLS, PROTOCOLS_WITH_PORTS, SystemNames, TCP, UDP};

use crate::diagnostic::{Diagnostics, Span};
use crate::model::{Direction, Kind, Knob, Setting};
use crate::units::Share;

pub const MOST_BYTES: u64 = 16 << 20;
pub const MOST_CLASSES: usize = 60_000;
pub const DEFAULT_MARK_MASK: u32 = 0xff00_0000;
pub const DEFAULT_PRIO: u8 = 4;

/// Reads a policy and reports every problem in it.
///
/// A policy with errors is still returned where its structure allows, so that later stages can
/// report theirs in the same run. A rate that could not be worked out is then zero.
pub fn parse(text: &str, names: &dyn SystemNames, grammars: Grammars, problems: &mut Diagnostics) -> Option<Policy> {
    let root = yaml::parse(text, problems)?;
    document::read(&root, &mut reader::Reader::new(problems, names, grammars))
}

/// A value, and where it was written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct At<T> {
    pub value: T,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub struct Policy {
    pub interfaces: Vec<At<String>>,
    pub shared: bool,
    pub link: Option<LinkLayer>,
    pub mtu: Option<u32>,
    pub mark_mask: u32,
    /// `None` is `auto`.
    pub firewall: Option<At<Backend>>,
    pub device: BTreeMap<Setting, At<u64>>,
    /// The uplink, the downlink, or both in that order.
    pub sections: Vec<Section>,
    pub expectations: Vec<Expectation>,
}

impl Policy {
    pub fn section(&self, direction: Direction) -> Option<&Section> {
        self.sections.iter().find(|section| section.direction == direction)
    }

    /// The sets of interfaces that each get one copy of the policy.
    pub fn groups(&self) -> Vec<Vec<String>> {
        let mut names: Vec<String> = self.interfaces.iter().map(|name| name.value.clone()).collect();
        names.sort();
        if self.shared { vec![names] } else { names.into_iter().map(|name| vec![name]).collect() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Iptables,
    Nftables,
}

/// One direction of the link.
#[derive(Clone, Debug)]
pub struct Section {
    pub direction: Direction,
    /// The section's key.
    pub span: Span,
    /// Bit/s; zero under `scheduler: none` with no rate.
    pub rate: u64,
    pub scheduler: Scheduler,
    pub grammar: &'static Grammar,
    /// The parameters of `scheduler: tbf` or `cake`.
    pub shaper: Option<Queue>,
    pub r2q: Option<At<u64>>,
    pub burst: Option<At<Burst>>,
    /// The `qdisc` key of the section itself.
    pub queue: Option<Rc<Queue>>,
    /// In file order, parents before their children; never empty.
    pub classes: Vec<ClassSpec>,
    /// The index of the leaf that takes unmatched packets.
    pub default: usize,
    pub mirrored: bool,
}

impl Section {
    pub fn leaves(&self) -> impl Iterator<Item = (usize, &ClassSpec)> {
        self.classes.iter().enumerate().filter(|(_, class)| class.leaf)
    }

    /// Whether any packet can go elsewhere than to the default class.
    pub fn classifies(&self) -> bool {
        self.leaves().any(|(index, class)| index != self.default && class.is_reachable())
    }

    /// Whether the class at `index` needs a mark that the policy does not give.
    pub fn needs_automatic_mark(&self, index: usize) -> bool {
        let class = &self.classes[index];
        index != self.default && class.mark.is_none() && !class.matches.is_empty()
    }
}

#[derive(Clone, Debug, Default)]
pub struct ClassSpec {
    pub name: String,
    /// The name's place.
    pub span: Span,
    /// An index into the section's classes; `None` at the top level.
    pub parent: Option<usize>,
    pub leaf: bool,
    /// Beside the link instead of under it.
    pub separate: bool,
    /// One of the classes that `per_host` makes.
    pub per_host: bool,
    /// Bit/s.
    pub rate: u64,
    pub ceil: u64,
    /// `rate` and `ceil` as the class's own lines give them.
    pub written: [Option<Share>; 2],
    pub prio: u8,
    pub burst: Option<At<Burst>>,
    pub cburst: Option<At<Burst>>,
    pub quantum: Option<At<u64>>,
    pub mark: Option<At<u32>>,
    /// Microseconds, for HFSC's real-time curve.
    pub latency: Option<At<u64>>,
    /// Its own, or the nearest ancestor's, or the section's.
    pub queue: Rc<Queue>,
    pub matches: Vec<Match>,
    /// It has a `mark` and no `match`, so it takes what the user's own firewall marked.
    pub takes_marked: bool,
}

impl ClassSpec {
    pub fn is_reachable(&self) -> bool {
        self.takes_marked || !self.matches.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Burst {
    /// Microseconds at the class's own rate.
    Time(u64),
    Bytes(u64),
}

/// A queue discipline as the policy gives it; the compiler derives the rest.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    /// `None` is `auto`.
    pub kind: Option<Kind>,
    pub span: Span,
    /// In the units of the kind's `Param`s.
    pub given: BTreeMap<Knob, At<u64>>,
    /// A bit for each of `FLOW_KEYS`; zero for the kind's own hash.
    pub hash_keys: u32,
}

/// One entry of a `match` list.
#[derive(Clone, Debug)]
pub struct Match {
    pub span: Span,
    /// The entry in one canonical spelling.
    pub text: String,
    /// A packet matches the entry if it matches any of these.
    pub cases: Vec<Case>,
}
