//! qosctl's own part of the firewall, with rules spelt as the back end lists them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What one program changes in one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Table {
    Ipset,
    Iptables,
    Ip6tables,
    Nft,
}

impl Table {
    pub const ALL: [Self; 4] = [Self::Ipset, Self::Iptables, Self::Ip6tables, Self::Nft];

    pub fn name(self) -> &'static str {
        ["ipset", "iptables", "ip6tables", "nft"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ruleset {
    pub chains: BTreeMap<String, Vec<String>>,
    pub hooks: Vec<Hook>,
    pub sets: BTreeMap<String, Set>,
}

impl Ruleset {
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.hooks.is_empty() && self.sets.is_empty()
    }
}

/// What brings packets to one of our chains.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hook {
    /// iptables: the foreign chain that holds the jump. nftables: our base chain.
    pub chain: String,
    /// iptables: the jump. nftables: the base chain's declaration.
    pub rule: String,
    /// The place of a jump among its neighbours, from 1, so that a rollback can return it there.
    pub position: Option<usize>,
}

impl Hook {
    pub fn same_as(&self, other: &Self) -> bool {
        (&self.chain, &self.rule) == (&other.chain, &other.rule)
    }
}

/// A hashed look-up by address.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Set {
    pub declaration: String,
    /// Each address, and what it maps to, if anything.
    pub elements: BTreeMap<String, String>,
}

/// What an import needs of rules that are not qosctl's.
#[derive(Default)]
pub struct WholeFirewall {
    /// Every chain of each mangle table. A machine can have a legacy one beside the usual.
    pub mangle: Vec<(Table, Ruleset)>,
    /// Whether iptables rewrites IPv4 source addresses.
    pub has_nat: bool,
    /// Why a table could not be read.
    pub failures: Vec<String>,
}
