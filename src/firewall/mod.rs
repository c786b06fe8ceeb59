//! Reads and changes qosctl's rules through the firewall's own programs.

mod ipset;
mod iptables;
mod nft;
pub mod program;

use crate::error::Result;
use crate::model::{Ruleset, Table, WholeFirewall};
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

/// Everyone's iptables rules, under both of its back ends.
pub fn read_whole() -> WholeFirewall {
    let mut firewall = WholeFirewall::default();
    for (table, names) in [(Table::Iptables, "ip_tables_names"), (Table::Ip6tables, "ip6_tables_names")] {
        let has_legacy = std::fs::read(format!("/proc/net/{names}")).is_ok_and(|listed| !listed.is_empty());
        let programs = [Some("save"), has_legacy.then_some("legacy-save")].into_iter().flatten();
        for save in programs.map(|save| format!("{}-{save}", table.name())).filter(|save| program::find(save).is_some())
        {
            if let Err(error) = iptables::read_whole(&save, table, &mut firewall) {
                firewall.failures.push(error.message);
            }
        }
    }
    firewall
}
