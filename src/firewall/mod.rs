//! Reads and changes qosctl's rules through the firewall's own programs.

mod ipset;
mod iptables;
mod nft;
pub mod program;

use crate::error::Result;
use crate::model::{Ruleset, Table};
use crate::plan::RulesetChange;

/// The input for the table's program that makes `change`.
pub fn script(table: Table, change: &RulesetChange) -> String {
    match table {
        Table::Ipset => ipset::script(change),
        Table::Iptables | Table::Ip6tables => iptables::script(change),
        Table::Nft => nft::script(change),
    }
}

/// The program and arguments that take `script` on standard input.
pub fn command(table: Table) -> (&'static str, &'static [&'static str]) {
    match table {
        Table::Ipset => ("ipset", &["-exist", "restore"]),
        Table::Iptables => ("iptables-restore", &["--noflush", "--wait", "10"]),
        Table::Ip6tables => ("ip6tables-restore", &["--noflush", "--wait", "10"]),
        Table::Nft => ("nft", &["-f", "-"]),
    }
}

pub fn is_installed(table: Table) -> bool {
    program::find(command(table).0).is_some()
}

pub fn change(table: Table, change: &RulesetChange) -> Result<()> {
    let (name, arguments) = command(table);
    program::run(name, arguments, &script(table, change)).map(drop)
}

/// Empty where the table's program is not installed.
pub fn read(table: Table) -> Result<Ruleset> {
    match table {
        _ if !is_installed(table) => Ok(Ruleset::default()),
        Table::Ipset => ipset::read(),
        Table::Iptables => iptables::read("iptables-save"),
        Table::Ip6tables => iptables::read("ip6tables-save"),
        Table::Nft => nft::read(),
    }
}
