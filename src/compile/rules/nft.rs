//! Rules as nft 1.0.6 lists them with `--numeric`.

use ipnet::IpNet;

use super::writer::{Action, Guard, Outcome, Probe};
use crate::model::Handle;
use crate::policy::{Case, Family, PROTOCOLS, Range, TcpKind};

/// After mangle, where other software sets and copies whole marks, and before NAT.
pub const PRIORITY: i32 = -140;

pub fn base_chain(hook: &str) -> String {
    format!("type filter hook {} priority {PRIORITY}; policy accept;", hook.to_lowercase())
}

pub fn rules(case: &Case, guards: &[Guard], action: Action, mask: u32, comment: Option<&str>) -> Vec<String> {
    let differs_by_family = case.dscp.is_some() || case.tcp == Some(TcpKind::Ack);
    let families =
        if case.family.is_none() && differs_by_family { Family::BOTH.map(Some).to_vec() } else { vec![case.family] };
    let names_family =
        matches!(action, Action::LookUp(..)) || guards.iter().any(|guard| matches!(guard, Guard::InSet(_)));
    let rule = |family| {
        let words = (tests(case, family, names_family).into_iter().flatten())
            .chain(guards.iter().map(|test| guard(*test, mask)))
            .chain([statement(action, mask)])
            .chain(comment.map(|comment| format!("comment \"{comment}\"")));
        words.collect::<Vec<_>>().join(" ")
    };
    families.into_iter().map(rule).collect()
}

fn ip(family: Family) -> &'static str {
    ["ip", "ip6"][family as usize]
}

fn address(network: IpNet) -> String {
    if network.prefix_len() == network.max_prefix_len() { network.addr().to_string() } else { network.to_string() }
}

fn tests(case: &Case, family: Option<Family>, names_family: bool) -> [Option<String>; 14] {
    let ip = ip(family.unwrap_or(Family::V4));
    let names_family = names_family
        || case.src.is_some()
        || case.dst.is_some()
        || case.dscp.is_some()
        || case.tcp == Some(TcpKind::Ack);
    let names_proto = !case.sport.is_empty() || !case.dport.is_empty() || case.tcp.is_some();
    let proto = PROTOCOLS.iter().find(|(_, number)| Some(*number) == case.proto).map_or("th", |(name, _)| name);
    let ports = |key: &str, ranges: &[Range]| match ranges {
        [] => None,
        [only] => Some(format!("{proto} {key} {}", only.show('-'))),
        _ => Some(format!(
            "{proto} {key} {{ {} }}",
            ranges.iter().map(|range| range.show('-')).collect::<Vec<_>>().join(", ")
        )),
    };
    [
        case.from.as_ref().map(|name| format!("iifname \"{name}\"")),
        case.to.as_ref().map(|name| format!("oifname \"{name}\"")),
        // nft leaves `meta nfproto` out of some listings, and a rollback reloads what was listed.
        family.filter(|_| !names_family).map(|family| format!("{ip} version {}", [4, 6][family as usize])),
        case.src.map(|network| format!("{ip} saddr {}", address(network))),
        case.dst.map(|network| format!("{ip} daddr {}", address(network))),
        case.dscp.map(|dscp| format!("{ip} dscp {dscp:#04x}")),
        case.proto.filter(|_| !names_proto).map(|number| format!("meta l4proto {number}")),
        ports("sport", &case.sport),
        ports("dport", &case.dport),
        case.tcp.map(|kind| {
            if kind == TcpKind::Syn { "tcp flags 0x2" } else { "tcp flags 0x10 / 0x1,0x2,0x4,0x10" }.into()
        }),
        family.filter(|_| case.tcp == Some(TcpKind::Ack)).map(no_payload),
        case.user.map(|uid| format!("meta skuid {uid}")),
        case.length.map(|length| format!("meta length {}", length.show('-'))),
        case.conn_bytes.map(|bytes| format!("ct bytes >= {bytes}")),
    ]
}

/// Each TCP header length, with the packet length that leaves nothing after it.
fn no_payload(family: Family) -> String {
    // IPv6's length field leaves the fixed header out.
    let header = if family == Family::V4 { family.header_length() } else { 0 };
    let pairs: Vec<String> = (5..=15).map(|words| format!("{} . {:#x}", header + 4 * words, words << 4)).collect();
    format!("{} length . @th,96,8 {{ {} }}", ip(family), pairs.join(", "))
}

fn key(probe: Probe) -> String {
    let any: IpNet =
        if probe.family == Family::V4 { IpNet::V4(Default::default()) } else { IpNet::V6(Default::default()) };
    let netmask = IpNet::new(any.addr(), probe.prefix_length)
        .ok()
        .filter(|network| network.prefix_len() < network.max_prefix_len());
    let cut = netmask.map(|network| format!(" & {}", network.netmask())).unwrap_or_default();
    format!("{} {}{cut}", ip(probe.family), if probe.is_source { "saddr" } else { "daddr" })
}

fn compare(field: &str, mask: u32, operator: &str, value: u32) -> String {
    let implied = if operator == "==" { String::new() } else { format!("{operator} ") };
    match mask.leading_ones() {
        32 => format!("{field} {implied}{value:#010x}"),
        length if length == mask.count_ones() => format!("{field} {implied}{value:#010x}/{length}"),
        _ => format!("{field} & {mask:#010x} {operator} {value:#010x}"),
    }
}

fn assign(field: &str, mask: u32, value: u32) -> String {
    match value {
        _ if mask == u32::MAX => format!("{field} set {value:#010x}"),
        _ if value == mask => format!("{field} set {field} | {value:#010x}"),
        0 => format!("{field} set {field} & {:#010x}", !mask),
        _ => format!("{field} set {field} & {:#010x} | {value:#010x}", !mask | value),
    }
}

fn guard(guard: Guard, mask: u32) -> String {
    match guard {
        Guard::MarkIs(mark) => compare("meta mark", mask, "==", mark),
        Guard::ForeignBits => compare("meta mark", !mask, "!=", 0),
        Guard::ConnectionClassified => compare("ct mark", mask, "!=", 0),
        Guard::ConnectionUnclassified => compare("ct mark", mask, "==", 0),
        Guard::ConnectionUnmarked => compare("ct mark", u32::MAX, "==", 0),
        Guard::ForeignConnectionBits => compare("ct mark", !mask, "!=", 0),
        Guard::InSet(probe) if key(probe).contains('&') => format!("{} == @{}", key(probe), probe.set),
        Guard::InSet(probe) => format!("{} @{}", key(probe), probe.set),
    }
}

fn statement(action: Action, mask: u32) -> String {
    match action {
        Action::SetMark(mark) => assign("meta mark", mask, mark),
        Action::Save => "ct mark set meta mark".into(),
        Action::Restore => "meta mark set ct mark".into(),
        Action::ClearConnection => assign("ct mark", mask, 0),
        Action::Classify(Handle::NONE) => "meta priority set none".into(),
        Action::Classify(class) => format!("meta priority set {class}"),
        Action::Jump(chain) => format!("jump {chain}"),
        Action::Goto(chain) => format!("goto {chain}"),
        Action::Return => "return".into(),
        Action::LookUp(probe, _) => format!("{} vmap @{}", key(probe), probe.set),
    }
}

/// The role and rules of a chain that saves or restores the masked bits. nft 1.0.6 cannot merge
/// two marks in one expression, so it goes bit by bit, and a bit that is right is never disturbed.
pub fn copy_mark(action: Action, mask: u32) -> (&'static str, Vec<String>) {
    let (role, from, to) = if matches!(action, Action::Save) {
        ("SAVE", "meta mark", "ct mark")
    } else {
        ("RESTORE", "ct mark", "meta mark")
    };
    if mask == u32::MAX {
        return (role, vec![statement(action, mask)]);
    }
    let bits = (0..32).map(|bit| 1 << bit).filter(|bit| mask & bit != 0);
    let rules = bits.flat_map(|bit| {
        [bit, 0].map(|value| format!("{} {}", compare(from, bit, "==", value), assign(to, bit, value)))
    });
    (role, rules.collect())
}

pub fn set_declaration(family: Family, is_map: bool) -> String {
    format!("type {}_addr{}", family.name(), if is_map { " : verdict" } else { "" })
}

pub fn element(network: IpNet, outcome: Option<&Outcome>) -> (String, String) {
    (network.addr().to_string(), outcome.map(|outcome| format!("goto {}", outcome.chain)).unwrap_or_default())
}
