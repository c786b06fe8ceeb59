//! Why a packet goes where it goes.

use std::collections::{BTreeSet, HashSet};

use super::Subject;
use super::classify::{self, Classifier, Condition, Test};
use crate::policy::{PROTOCOLS_WITH_PORTS, Packet, Proto, TCP};

pub struct Explanation<'a> {
    pub chosen_by: Test<'a>,
    pub assumptions: Vec<Assumption>,
    /// Earlier tests, one for each other class, that only an assumption keeps from taking the packet.
    pub rivals: Vec<Test<'a>>,
}

/// What was taken for a key that the section tests and the packet does not give.
pub struct Assumption {
    pub key: &'static str,
    /// `None` is a value that no entry asks for.
    pub value: Option<String>,
}

pub fn explain<'a>(subject: &Subject<'a>, packet: &Packet) -> Explanation<'a> {
    let classifier = Classifier::new(subject);
    let completed = classify::completed(packet, subject.full_length());
    let place = classifier.first_match(&completed);
    let chosen_by = classifier.tests[place];

    // What the given keys imply is no assumption.
    let known = Packet {
        family: packet.families().next(),
        proto: packet.proto.or(packet.tcp.map(|_| Proto::Number(TCP))),
        ..packet.clone()
    };
    let (given, assumed) = (known.given(), completed.given());
    let tested: BTreeSet<&str> = classifier.tests.iter().flat_map(|test| tested_keys(test.condition)).collect();
    let assumptions = (Packet::KEYS.into_iter())
        .filter(|key| tested.contains(key) && given.iter().all(|(other, _)| other != key) && can_have(&known, key))
        .map(|key| Assumption {
            key,
            value: assumed.iter().find(|(other, _)| *other == key).map(|(_, value)| value.clone()),
        })
        .collect();

    let has_ports = packet.sport.or(packet.dport).is_some();
    let mut classes = HashSet::from([chosen_by.class]);
    let is_rival = |test: &Test| {
        let rules_ports_out = matches!(test.condition, Condition::Case(_, case)
            if case.proto.is_some_and(|proto| !PROTOCOLS_WITH_PORTS.contains(&proto)));
        !(has_ports && rules_ports_out)
            && test.condition.holds(&known, subject.policy.mark_mask, true)
            && classes.insert(test.class)
    };
    Explanation { chosen_by, assumptions, rivals: classifier.tests[..place].iter().copied().filter(is_rival).collect() }
}

fn can_have(packet: &Packet, key: &str) -> bool {
    let may_be = |allowed: &[u8]| {
        packet.proto.is_none_or(|proto| matches!(proto, Proto::Number(number) if allowed.contains(&number)))
    };
    match key {
        "sport" | "dport" => may_be(&PROTOCOLS_WITH_PORTS),
        "tcp" => may_be(&[TCP]),
        "from" => packet.user.is_none(),
        "user" => packet.from.is_none(),
        _ => true,
    }
}

fn tested_keys(condition: Condition) -> Vec<&'static str> {
    let case = match condition {
        Condition::Case(_, case) => case,
        Condition::Marked(_) => return vec!["mark"],
        Condition::Always => return Vec::new(),
    };
    let keys = [
        ("family", case.family.is_some()),
        ("proto", case.proto.is_some()),
        ("src", case.src.is_some()),
        ("dst", case.dst.is_some()),
        ("sport", !case.sport.is_empty()),
        ("dport", !case.dport.is_empty()),
        ("from", case.from.is_some()),
        ("to", case.to.is_some()),
        ("user", case.user.is_some()),
        ("dscp", case.dscp.is_some()),
        ("length", case.length.is_some()),
        ("tcp", case.tcp.is_some()),
        ("conn_bytes", case.conn_bytes.is_some()),
    ];
    keys.into_iter().filter_map(|(key, is_tested)| is_tested.then_some(key)).collect()
}
