//! iptables-save's text to a ruleset, and a change to iptables-restore's.

use std::collections::HashMap;

use ipnet::IpNet;

use super::program;
use crate::error::{Error, Result};
use crate::model::names::CHAIN_PREFIX;
use crate::model::{Hook, Ruleset, Table, WholeFirewall};
use crate::plan::RulesetChange;

/// The names that iptables knows even without /etc/protocols.
const BUILT_IN_PROTOCOLS: &str = "icmp 1\nesp 50\nah 51\nipv6-icmp 58 icmpv6\nsctp 132\nipv6-mh 135 mh\nudplite 136";

pub fn read(save: &str) -> Result<Ruleset> {
    let listing = program::run(save, &["-t", "mangle"], "")?;
    mangle_table(save, &listing, CHAIN_PREFIX)
}

/// Adds what `save` lists to `firewall`. With no table named, it loads no module and makes no table.
pub fn read_whole(save: &str, table: Table, firewall: &mut WholeFirewall) -> Result<()> {
    let listing = program::run(save, &[], "")?;
    let lines_of = |name| listing.lines().skip_while(move |line| *line != name).take_while(|line| *line != "COMMIT");
    firewall.has_nat |= table == Table::Iptables
        && lines_of("*nat").any(|line| line.contains("-j MASQUERADE") || line.contains("-j SNAT"));
    let remarks = listing.lines().filter(|line| line.starts_with('#') && line.contains("mangle"));
    let mangle = (table, mangle_table(save, &remarks.chain(lines_of("*mangle")).collect::<Vec<_>>().join("\n"), "")?);
    if !firewall.mangle.contains(&mangle) {
        firewall.mangle.push(mangle);
    }
    Ok(())
}

/// The chains whose names start with `prefix`, and the jumps to them from others.
fn mangle_table(save: &str, listing: &str, prefix: &str) -> Result<Ruleset> {
    // It exits with 0 all the same, and "no chains" would be a false reading.
    if listing.lines().any(|line| line.starts_with('#') && line.contains("incompatible")) {
        let message = format!("{save} cannot read the mangle table, which holds a rule that only nft can express");
        return Err(Error::new(message).fix("move that rule to a table of its own, or write `firewall: nftables`"));
    }
    Ok(parse(listing, prefix, &std::fs::read_to_string("/etc/protocols").unwrap_or_default()))
}

fn parse(listing: &str, prefix: &str, protocols: &str) -> Ruleset {
    let mut ruleset = Ruleset::default();
    let mut positions: HashMap<&str, usize> = HashMap::new();
    for line in listing.lines() {
        if let Some((name, _)) =
            line.strip_prefix(':').and_then(|line| line.split_once(' ')).filter(|(name, _)| name.starts_with(prefix))
        {
            ruleset.chains.insert(name.into(), Vec::new());
        }
        let Some(line) = line.strip_prefix("-A ") else { continue };
        let (chain, rule) = line.split_once(' ').unwrap_or((line, ""));
        let position = *positions.entry(chain).and_modify(|position| *position += 1).or_insert(1);
        if let Some(rules) = ruleset.chains.get_mut(chain) {
            rules.push(respelt(rule, protocols));
        } else if rule.rsplit(' ').next().is_some_and(|target| ruleset.chains.contains_key(target)) {
            ruleset.hooks.push(Hook { chain: chain.into(), rule: rule.into(), position: Some(position) });
        }
    }
    ruleset
}

/// Protocol names depend on the machine, and some IPv6 addresses have two short forms.
fn respelt(rule: &str, protocols: &str) -> String {
    let number = |name: &str| {
        let entries = protocols
            .lines()
            .chain(BUILT_IN_PROTOCOLS.lines())
            .map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
        entries
            .filter(|words| words.clone().any(|word| word == name))
            .find_map(|mut words| words.nth(1))
            .map(String::from)
    };
    let mut words: Vec<String> = Vec::new();
    for word in rule.split(' ') {
        let other = match words.last().map(String::as_str) {
            Some("-p") if !matches!(word, "tcp" | "udp") => number(word),
            Some("-s" | "-d") => word.parse::<IpNet>().ok().map(|network| network.to_string()),
            _ => None,
        };
        words.push(other.unwrap_or_else(|| word.into()));
    }
    words.join(" ")
}

/// Declaring a chain creates or flushes it. Built-in chains are never declared: that would
/// overwrite their policy.
pub fn script(change: &RulesetChange) -> String {
    let mut lines = vec!["*mangle".to_string()];
    lines.extend(change.chains.keys().chain(&change.removed_chains).map(|name| format!(":{name} - [0:0]")));
    lines.extend(change.removed_hooks.iter().map(|hook| format!("-D {} {}", hook.chain, hook.rule)));
    lines.extend(
        change.chains.iter().flat_map(|(name, rules)| rules.iter().map(move |rule| format!("-A {name} {rule}"))),
    );
    lines.extend(change.hooks.iter().map(|hook| match hook.position {
        Some(position) => format!("-I {} {position} {}", hook.chain, hook.rule),
        None => format!("-A {} {}", hook.chain, hook.rule),
    }));
    lines.extend(change.removed_chains.iter().map(|name| format!("-X {name}")));
    lines.join("\n") + "\nCOMMIT\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_only_our_chains_and_the_jumps_to_them() {
        let listing = "*mangle\n:POSTROUTING ACCEPT [0:0]\n:OTHER - [0:0]\n:QOSCTL-A - [0:0]\n-A POSTROUTING -j OTHER\n\
            -A POSTROUTING -j QOSCTL-A\n-A OTHER -j RETURN\n-A QOSCTL-A -p gre -j RETURN\n-A QOSCTL-A -p esp -j RETURN\nCOMMIT\n";
        let ruleset = parse(listing, CHAIN_PREFIX, "gre\t47\tGRE\t# General Routing Encapsulation");
        assert_eq!(
            ruleset.chains,
            [("QOSCTL-A".into(), vec!["-p 47 -j RETURN".into(), "-p 50 -j RETURN".into()])].into()
        );
        assert_eq!(
            ruleset.hooks,
            [Hook { chain: "POSTROUTING".into(), rule: "-j QOSCTL-A".into(), position: Some(2) }]
        );
    }
}
