//! Rules exactly as iptables-save prints them, so that reading them back shows no difference.

use ipnet::IpNet;

use super::writer::{Action, Guard, Outcome, Probe};
use crate::policy::{Case, Family, Range, TCP, TcpKind, UDP};

/// multiport takes this many ports, and a range counts as two.
const MULTIPORT_SLOTS: usize = 15;
const LONGEST_TCP_HEADER: u16 = 60;

pub fn rules(
    family: Family,
    case: &Case,
    guards: &[Guard],
    action: Action,
    mask: u32,
    comment: Option<&str>,
) -> Vec<String> {
    let head = [
        case.src.map(|network| format!("-s {network}")),
        case.dst.map(|network| format!("-d {network}")),
        case.from.as_ref().map(|name| format!("-i {name}")),
        case.to.as_ref().map(|name| format!("-o {name}")),
        case.proto.map(|proto| match proto {
            TCP => "-p tcp".into(),
            UDP => "-p udp".into(),
            number => format!("-p {number}"),
        }),
        case.tcp.map(|kind| tcp(kind, family)),
    ];
    let tail = [
        case.user.map(|uid| format!("-m owner --uid-owner {uid}")),
        case.dscp.map(|dscp| format!("-m dscp --dscp {dscp:#04x}")),
        case.length.map(|length| format!("-m length --length {}", length.show(':'))),
        case.conn_bytes
            .map(|bytes| format!("-m connbytes --connbytes {bytes} --connbytes-mode bytes --connbytes-dir both")),
    ];
    let tail: Vec<String> = (tail.into_iter().flatten())
        .chain(guards.iter().map(|test| guard(*test, mask)))
        .chain(comment.map(|comment| format!("-m comment --comment {comment}")))
        .collect();

    let mut rules = Vec::new();
    for sport in multiport("sports", &case.sport) {
        for dport in multiport("dports", &case.dport) {
            let tests = head.iter().chain([&sport, &dport]).flatten().chain(&tail);
            let tests: String = tests.flat_map(|test| [test.as_str(), " "]).collect();
            rules.extend(targets(action, mask).into_iter().map(|target| format!("{tests}{target}")));
        }
    }
    rules
}

/// The alternatives that cover `ranges`; one that tests nothing if there are none.
fn multiport(option: &str, ranges: &[Range]) -> Vec<Option<String>> {
    let mut lists: Vec<(usize, Vec<String>)> = Vec::new();
    for range in ranges {
        let slots = if range.low == range.high { 1 } else { 2 };
        match lists.last_mut().filter(|(used, _)| used + slots <= MULTIPORT_SLOTS) {
            Some((used, list)) => {
                *used += slots;
                list.push(range.show(':'));
            }
            None => lists.push((slots, vec![range.show(':')])),
        }
    }
    let matches = lists.into_iter().map(|(_, list)| Some(format!("-m multiport --{option} {}", list.join(","))));
    if ranges.is_empty() { vec![None] } else { matches.collect() }
}

fn tcp(kind: TcpKind, family: Family) -> String {
    if kind == TcpKind::Syn {
        return "-m tcp --tcp-flags SYN SYN".into();
    }
    // u32 fails on reading past the packet's end. This skips by the TCP header's length and reads
    // the four bytes that end with the payload's first, so its negation means "no payload".
    let header = family.header_length();
    let has_payload = format!("{:#x}>>0x1a&0x3c@{:#x}&0x0=0x0", header + 12, header - 3);
    format!(
        "-m tcp --tcp-flags FIN,SYN,RST,ACK ACK -m length --length 0:{} -m u32 ! --u32 \"{has_payload}\"",
        header + LONGEST_TCP_HEADER
    )
}

fn masked(value: u32, mask: u32) -> String {
    if mask == u32::MAX { format!("{value:#x}") } else { format!("{value:#x}/{mask:#x}") }
}

fn side(probe: Probe) -> String {
    format!("{} {}", probe.set, if probe.is_source { "src" } else { "dst" })
}

fn guard(guard: Guard, mask: u32) -> String {
    match guard {
        Guard::MarkIs(mark) => format!("-m mark --mark {}", masked(mark, mask)),
        Guard::ForeignBits => format!("-m mark ! --mark {}", masked(0, !mask)),
        Guard::ConnectionClassified => format!("-m connmark ! --mark {}", masked(0, mask)),
        Guard::ConnectionUnclassified => format!("-m connmark --mark {}", masked(0, mask)),
        Guard::ConnectionUnmarked => "-m connmark --mark 0x0".into(),
        Guard::ForeignConnectionBits => format!("-m connmark ! --mark {}", masked(0, !mask)),
        Guard::InSet(probe) => format!("-m set --match-set {}", side(probe)),
    }
}

fn targets(action: Action, mask: u32) -> Vec<String> {
    vec![match action {
        Action::SetMark(mark) => format!("-j MARK --set-xmark {mark:#x}/{mask:#x}"),
        Action::Save => format!("-j CONNMARK --save-mark --nfmask {mask:#x} --ctmask {mask:#x}"),
        Action::Restore => format!("-j CONNMARK --restore-mark --nfmask {mask:#x} --ctmask {mask:#x}"),
        Action::ClearConnection => format!("-j CONNMARK --set-xmark 0x0/{mask:#x}"),
        Action::Classify(class) => format!("-j CLASSIFY --set-class {:04x}:{:04x}", class.major, class.minor),
        Action::Jump(chain) => format!("-j {chain}"),
        Action::Goto(chain) => format!("-g {chain}"),
        Action::Return => "-j RETURN".into(),
        Action::LookUp(probe, with_priority) => {
            let map = format!(
                "-j SET --map-set {} --map-mark{}",
                side(probe),
                if with_priority { " --map-prio" } else { "" }
            );
            return vec![map, format!("{} -j RETURN", guard(Guard::InSet(probe), mask))];
        }
    }]
}

pub fn set_declaration(family: Family) -> String {
    format!("hash:net family {} maxelem 1048576 skbinfo", ["inet", "inet6"][family as usize])
}

/// As `ipset save` prints it.
pub fn element(network: IpNet, outcome: Option<&Outcome>, mask: u32) -> (String, String) {
    let value = outcome.map(|outcome| {
        let priority = outcome.class.map(|class| format!(" skbprio {:x}:{:x}", class.major, class.minor));
        format!("skbmark {}{}", masked(outcome.mark, mask), priority.unwrap_or_default())
    });
    (network.to_string(), value.unwrap_or_default())
}
