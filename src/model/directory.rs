//! An nftables table that finds a subscriber's class by one look-up of an address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Direction, Handle};

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct Directory {
    /// `None` where its chain, rules or maps are not those that qosctl writes.
    pub lookup: Option<DirectoryRule>,
    /// They do not overlap.
    pub blocks: BTreeSet<Block>,
}

/// The firewall's rules choose the packets, by giving them a priority that is no class's.
#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct DirectoryRule {
    /// An upload goes by its source, and a download by its destination.
    pub direction: Direction,
    pub asked_by: Handle,
    /// For an address that no block has.
    pub otherwise: Handle,
}

/// The first address, the last, and their class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Block(pub IpAddr, pub IpAddr, pub Handle);

impl Directory {
    /// After either firewall's rules, and before NAT.
    pub const PRIORITY: i32 = -139;
    pub const CHAIN: &str = "postrouting";
}
