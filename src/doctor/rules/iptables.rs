//! Every table of both iptables back ends, as iptables-save prints them.

use super::{Access, Chain, Interfaces, MANGLE_PRIORITY, Mark, MarkUse, Rule, Table, Target, number, words};
use crate::error::Error;
use crate::firewall::program;
use crate::model::names::CHAIN_PREFIX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    pub fn name(self) -> &'static str {
        ["nft", "legacy"][self as usize]
    }
}

pub fn active() -> Option<Backend> {
    let version = program::run("iptables-restore", &["--version"], "").ok()?;
    Some(if version.contains("nf_tables") { Backend::Nft } else { Backend::Legacy })
}

pub fn read(failures: &mut Vec<Error>) -> Vec<Table> {
    let mut tables = Vec::new();
    for (family, tool) in [("ip", "iptables"), ("ip6", "ip6tables")] {
        let legacy_names = std::fs::read_to_string(format!("/proc/net/{family}_tables_names")).unwrap_or_default();
        for backend in [Backend::Nft, Backend::Legacy] {
            let command = format!("{tool}-{}", backend.name());
            // Where iptables was built with one back end, it has only the plain name.
            let plain = || Some(format!("{tool}-save")).filter(|_| active() == Some(backend));
            if backend == Backend::Legacy && legacy_names.is_empty() {
                continue;
            }
            let Some(save) =
                Some(format!("{command}-save")).filter(|save| program::find(save).is_some()).or_else(plain)
            else {
                continue;
            };
            match program::run(&save, &[], "") {
                Ok(listing) => tables.extend(parse(&listing, &command, family, backend)),
                Err(failure) => failures.push(failure),
            }
        }
    }
    tables
}

fn base(table: &str, chain: &str) -> Option<(String, i32)> {
    let priority = match (table, chain) {
        ("raw", _) => -300,
        ("mangle", _) => MANGLE_PRIORITY,
        ("nat", "PREROUTING" | "OUTPUT") => -100,
        ("nat", _) => 100,
        _ => 0,
    };
    ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"]
        .contains(&chain)
        .then(|| (chain.to_lowercase(), priority))
}

fn parse(listing: &str, command: &str, family: &str, backend: Backend) -> Vec<Table> {
    let mut tables: Vec<Table> = Vec::new();
    for line in listing.lines() {
        if let Some(name) = line.strip_prefix('*') {
            let place = format!("{command} -t {name}");
            tables.push(Table {
                place,
                backend: Some(backend),
                family: family.into(),
                name: name.into(),
                ..Table::default()
            });
        }
        let appended = line.strip_prefix("-A ").and_then(|line| line.split_once(' '));
        if let (Some((chain, text)), Some(table)) = (appended, tables.last_mut()) {
            let new = || Chain { base: base(&table.name, chain), rules: Vec::new() };
            table.chains.entry(chain.into()).or_insert_with(new).rules.push(rule(text));
        }
    }
    tables
}

fn rule(text: &str) -> Rule {
    let words = words(text);
    let mut rule = Rule { text: text.into(), ..Rule::default() };
    let mut mark = Mark::Packet;
    let copied = ["--nfmask", "--ctmask"].iter().map(|option| {
        words.windows(2).find(|pair| pair[0] == *option).and_then(|pair| number(pair[1])).unwrap_or(u32::MAX)
    });
    let copy = |mark| MarkUse { mark, access: Access::Copy, value: 0, mask: copied.clone().fold(0, |a, b| a | b) };
    for (index, option) in words.iter().enumerate() {
        let (before, argument) = (&words[..index], words.get(index + 1).copied().unwrap_or_default());
        let is_negated = before.ends_with(&["!"]);
        let interfaces = || {
            let name = argument.strip_suffix('+').map_or(argument.into(), |start| format!("{start}*"));
            Some(Interfaces { names: vec![name], is_negated })
        };
        let (value, mask) = argument.split_once('/').unwrap_or((argument, "0xffffffff"));
        let bits = number(value).zip(number(mask));
        match *option {
            _ if before.ends_with(&["--comment"]) => {}
            "-i" => rule.arrives_by = interfaces(),
            "-o" => rule.leaves_by = interfaces(),
            "-p" => rule.is_udp = argument == "udp" && !is_negated,
            "-m" => mark = if argument == "connmark" { Mark::Connection } else { Mark::Packet },
            "-j" | "-g" => {
                mark = if argument == "CONNMARK" { Mark::Connection } else { Mark::Packet };
                rule.target = target(argument, *option == "-g");
            }
            "--mark" => {
                rule.marks.extend(bits.map(|(value, mask)| MarkUse { mark, access: Access::Test, value, mask }))
            }
            // The mask's bits are cleared, and the value's are flipped.
            "--set-xmark" | "--tproxy-mark" => rule.marks.extend(bits.map(|(value, mask)| MarkUse {
                mark,
                access: Access::Set,
                value,
                mask: mask | value,
            })),
            "--save-mark" => rule.marks.push(copy(Mark::Connection)),
            "--restore-mark" => rule.marks.push(copy(Mark::Packet)),
            _ => {}
        }
    }
    rule
}

/// A built-in target such as LOG passes for a jump to a chain that has no rules.
fn target(name: &str, is_goto: bool) -> Target {
    match name {
        _ if name.starts_with(CHAIN_PREFIX) => Target::Ours,
        _ if is_goto => Target::Goto(name.into()),
        "ACCEPT" => Target::Accept,
        "RETURN" => Target::Return,
        "FLOWOFFLOAD" => Target::Flowtable,
        _ => Target::Jump(name.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uses(text: &str) -> Vec<(Mark, Access, u32, u32)> {
        rule(text).marks.iter().map(|used| (used.mark, used.access, used.value, used.mask)).collect()
    }

    #[test]
    fn reads_which_bits_a_rule_uses() {
        assert_eq!(
            uses("-m connmark ! --mark 0x1 -j MARK --set-xmark 0x4000/0x0"),
            [(Mark::Connection, Access::Test, 1, u32::MAX), (Mark::Packet, Access::Set, 0x4000, 0x4000)]
        );
        assert_eq!(
            uses("-j CONNMARK --restore-mark --nfmask 0x3f00 --ctmask 0x3f00"),
            [(Mark::Packet, Access::Copy, 0, 0x3f00)]
        );
    }

    #[test]
    fn a_comment_is_only_text() {
        let rule = rule(r#"-m comment --comment "not \" -j ACCEPT --mark 0xff000000" -m comment --comment -i -j LOG"#);
        assert!(rule.marks.is_empty() && rule.arrives_by.is_none());
        assert_eq!(rule.target, Target::Jump("LOG".into()));
    }
}
