//! The compiled trees of chains against the policy's plain first-match order.

mod common;

use std::collections::BTreeMap;

use common::firewall::Walk;
use common::random::{Generator, Variety, input};
use common::{Witness, frame};
use fastrand::Rng;
use qosctl::compile::{is_hidden, most_rules};
use qosctl::matching::{Case, Family, Field, Item, Packet, Reach, TcpKind, interfaces, syntax, vlan};
use qosctl::model::names::{DEFAULT_MINOR, UNSEEN_PRIO};
use qosctl::model::{Direction, Features, FilterSlot, LinkFacts, Table};

/// The devices on `wan0`, and their frames' tags.
const TAGS: [(&str, &[u16]); 4] = [("wan0", &[]), ("wan0.7", &[7]), ("wan0.200", &[200]), ("wan0.200.7", &[200, 7])];

/// A packet on the edge of one or two of the cases.
fn packet_near(cases: &[&Case], side: Field, rng: &mut Rng) -> Packet {
    let chosen = [(); 2].map(|()| *rng.choice(cases).unwrap());
    let family = chosen[0].family().unwrap_or(Family::BOTH[rng.usize(..2)]);
    let mut packet = Packet::default();
    packet.assume(Field::Family, family as u128);
    for field in Field::all() {
        let fits = |case: &&Case| case.family().is_none_or(|own| own == family);
        let lists = chosen.into_iter().filter(fits).filter_map(|case| case.test(field));
        let edge = lists.map(|test| *rng.choice(test.values.intervals()).unwrap()).next();
        let near =
            |(low, high): (u128, u128)| [low, low, low, high, high, high.saturating_add(1), low.saturating_sub(1)];
        let value = edge
            .map(|edge| near(edge)[rng.usize(..7)])
            .filter(|value| field != Field::Mark || Some(*value) == edge.map(|edge| edge.0));
        let value = match field.domain(Some(family)) {
            Some((least, most)) => Some(value.unwrap_or_else(|| rng.u128(least..=most)).clamp(least, most)),
            None => value,
        };
        let tail = chosen
            .iter()
            .flat_map(|case| case.tests())
            .find(|(own, _)| matches!(own, Field::Tail(end, _) if end.address() == field));
        let tail = tail.filter(|_| family == Family::V6 && rng.bool()).and_then(|(_, test)| test.values.least());
        let value =
            value.map(|value| tail.map_or(value, |tail| value >> 64 << 64 | tail)).filter(|_| packet.can_have(field));
        value.into_iter().for_each(|value| packet.assume(field, value));
    }
    if packet.value(Field::Tcp) == Some(TcpKind::Ack as u128) {
        packet.0.insert(Field::Length, Item::one(family.header_length() + 20 + 4 * rng.u16(..11)));
    }
    let (name, tags) = TAGS[rng.usize(..TAGS.len())];
    packet.0.remove(&Field::Vlan);
    vlan::value(tags).into_iter().for_each(|value| packet.assume(Field::Vlan, value));
    packet.0.insert(side, Item::one(interfaces::number(name)));
    packet
}

/// Returns the longest walk that was seen, and the one that is promised.
fn check(policy: &str, packets: usize, rng: &mut Rng) -> (usize, usize) {
    let mut input = input(policy);
    let tags = BTreeMap::from_iter(TAGS[1..].iter().map(|(name, tags)| (name.to_string(), tags.to_vec())));
    let link = LinkFacts { uppers: tags.keys().cloned().collect(), tags, ..LinkFacts::default() };
    let compiled = input.compile(&Features::default(), &[("wan0".into(), link)].into(), &[]);
    assert!(input.is_valid(), "{:?}", input.problems);
    // A mirror says so where it leaves entries out.
    let is_partial = input.problems.into_sorted().iter().any(|problem| problem.message.contains("such entries out"));
    let (policy, promised, mut longest) = (input.policy.unwrap(), most_rules(&compiled.state.firewall), 0);
    for (section, tree) in policy
        .sections
        .iter()
        .zip(&compiled.trees)
        .filter(|(section, _)| section.classifies() && !(is_partial && section.mirrored))
    {
        let cases = Vec::from_iter(section.choices().map(|choice| choice.case));
        let is_upload = section.direction == Direction::Uplink;
        for _ in 0..packets {
            let mut packet = packet_near(&cases, if is_upload { Field::To } else { Field::From }, rng);
            if section.via.is_some() {
                packet.0.extend([(Field::To, Item::one(interfaces::number("lan0"))), (Field::Local, Item::one(0u8))]);
            }
            let class = section.choices().find(|choice| choice.case.holds(&packet)).unwrap().class;
            let expected = &tree.classes[class];

            let own = packet.family().unwrap().pick(Table::Iptables, Table::Ip6tables);
            let ruleset = compiled.state.firewall.get(&own).or(compiled.state.firewall.get(&Table::Nft));
            let mark = packet.value(Field::Mark).unwrap_or(0) as u32;
            let mut walk = Walk { mark, ..Walk::default() };
            let hook = if section.is_redirected() { "QOSCTL-FORWARD" } else { "QOSCTL-POSTROUTING" };
            // What only an upload shows reaches the download by its connection.
            if section.is_redirected() && section.test_of(|field| field.facts().reach == Reach::Carried).is_some() {
                let upload = Packet(packet.0.iter().map(|(field, item)| (field.reversed(), *item)).collect());
                let mut first = Walk::default();
                ruleset.inspect(|ours| first.through(ours, "QOSCTL-POSTROUTING", &upload, 1));
                walk.connection_mark = first.connection_mark;
                if section.classes.iter().any(|class| class.takes_marked.is_some()) {
                    continue;
                }
            }
            ruleset.filter(|ours| ours.chains.contains_key(hook)).inspect(|ours| walk.through(ours, hook, &packet, 1));
            let filtered = |mark| frame::class_of(tree.scheduler(0, &compiled.state).unwrap(), &packet, mark);
            let carried = if section.is_redirected() { walk.connection_mark } else { walk.mark };
            let minor = walk.priority.map(|class| class.minor).or(filtered(carried)).unwrap_or(DEFAULT_MINOR);
            assert_eq!(minor, expected.minor, "on the {}, {packet:?} is not in {}", section.direction, expected.name);

            assert_eq!(walk.dscp, section.dscp_of(class), "on the {}, {packet:?}", section.direction);

            // A connection's first packet has no mark.
            let is_shown = |field| !is_hidden(field) || [Field::Dst, Field::Dport].contains(&field);
            if section.is_redirected()
                && section.test_of(|field| !is_shown(field)).is_none()
                && mark == 0
                && cases.len() < 50
            {
                let has_filters =
                    tree.scheduler(0, &compiled.state).unwrap().filters.contains_key(&FilterSlot::at(UNSEEN_PRIO));
                assert!(!has_filters || filtered(0).unwrap_or(DEFAULT_MINOR) == minor, "{packet:?}, with no mark");
            }
            let names_marks = section.classes.iter().any(|class| class.mark.is_some());
            assert!(walk.priority.is_none() || names_marks || walk.mark == mark, "a mark outlives the classifier");
            longest = longest.max(walk.rules);
        }
    }
    assert!(longest <= promised, "{longest} rules, of at most {promised}");
    (longest, promised)
}

#[test]
fn random_policies_give_every_packet_its_class() {
    for seed in 0..150 {
        let mut generator = Generator::new(seed, Variety::everything());
        let policy = generator.policy().yaml();
        let _witness = Witness(format!("seed {seed}:\n{policy}"));
        check(&policy, 100, &mut generator.rng);
    }
}

#[test]
fn so_do_their_downlinks_on_the_lans_interface() {
    for seed in 0..40 {
        let mut generator = Generator::new(seed, Variety { schedulers: &["htb"], ..Variety::everything() });
        let policy = generator.policy().yaml().replace("downlink:\n", "downlink:\n  via: lan0\n");
        let _witness = Witness(format!("seed {seed}:\n{policy}"));
        check(&policy, 100, &mut generator.rng);
    }
}

#[test]
fn and_its_dscp() {
    for seed in 0..100 {
        let mut generator = Generator::new(seed, Variety::everything());
        let mut with_keys = |line: &str| match (line.trim_start().strip_prefix("- name:"), generator.rng.u8(..6)) {
            (Some(_), dscp @ 0..3) => format!("{line}\n{}  set_dscp: {}\n", line.split('-').next().unwrap(), dscp * 23),
            (None, 0..3) if line.ends_with("link:") => format!("{line}\n  wash: true\n"),
            _ => format!("{line}\n"),
        };
        let policy =
            String::from_iter(Generator::new(seed, Variety::everything()).policy().yaml().lines().map(&mut with_keys));
        let _witness = Witness(format!("seed {seed}:\n{policy}"));
        check(&policy, 100, &mut generator.rng);
    }
}

fn policy_of(entries: impl Iterator<Item = String>, firewall: &str) -> String {
    let class = |(index, entry)| format!("    - {{name: c{index}, match: [{entry}]}}\n");
    format!(
        "interface: wan0\nfirewall: {firewall}\nmark_mask: 0xffff0000\nuplink:\n  rate: 10gbit\n  classes:\n{}    - {{name: other}}\n",
        String::from_iter(entries.enumerate().map(class))
    )
}

fn address(rng: &mut Rng) -> String {
    let (host, spare) = (rng.u16(..1024), rng.choice([0, 0, 0, 0, 0, 0, 1, 3, 9]).unwrap());
    let family = Family::BOTH[usize::from(rng.u8(..4) == 0)];
    let low = family.pick(10 << 24, 0xfd << 120) | u128::from(host >> spare << spare);
    format!("\"{}/{}\"", syntax::address(family, low), family.address_bits() - spare)
}

#[test]
fn so_do_large_ones_whose_classes_overlap() {
    for seed in 0..48 {
        let mut rng = Rng::with_seed(seed);
        let mut shape = 0;
        let entry = |_| {
            shape = if rng.u8(..40) == 0 { rng.u64(..9) } else { shape };
            let [a, b] = [(); 2].map(|()| rng.u16(1..600));
            match (seed + shape) % 9 {
                0 => format!("{{src: {}}}", address(&mut rng)),
                1 => format!("{{host: [{}, {}]}}", address(&mut rng), address(&mut rng)),
                2 => format!("{{dport: [{a}, {b}-{}]}}", b + a % 7),
                3 => format!("{{port: {a}}}"),
                4 => format!("{{proto: udp, sport: {a}}}, {{proto: tcp, dport: {b}}}"),
                5 => format!("{{src: {}, dport: {a}, from: lan{}}}", address(&mut rng), b % 3),
                6 => format!("{{dst: {}, not: {{dport: {a}}}}}", address(&mut rng)),
                7 => format!("{{from: lan{}, dscp: {}}}", a % 9, b % 64),
                _ => format!(
                    "{{dport: {a}, dst: [{}]}}",
                    Vec::from_iter((0..b / 9 + 1).map(|_| address(&mut rng))).join(", ")
                ),
            }
        };
        let policy = policy_of((0..150).map(entry), ["iptables", "nftables"][seed as usize % 2]);
        let _witness = Witness(format!("seed {seed}"));
        check(&(policy + "downlink: {rate: 10gbit, mirror: true}"), 300, &mut rng);
    }
}

#[test]
fn a_thousand_times_the_classes_is_a_few_more_rules() {
    let host = |n: u32| format!("10.{}.{}.{}", n % 3, n * 7919 % 4096 / 256, n * 7919 % 256);
    let shapes: [&dyn Fn(u32) -> String; 4] = [
        &|n| format!("{{dport: {}}}", 1 + n * 7919 % 65_000),
        &|n| format!("{{src: {}}}", if n == 2990 { "10.0.0.0/8".into() } else { host(n) }),
        &|n| format!("{{src: {}, from: lan0{}}}", host(n / 2), [", dscp: ef", ""][n as usize % 2]),
        &|n| format!("{{src: [{}, \"fd00:{n:x}::/56\"]}}", host(n)),
    ];
    for (shape, firewall) in shapes.into_iter().flat_map(|shape| [(shape, "iptables"), (shape, "nftables")]) {
        let (longest, promised) = check(&policy_of((0..3000).map(shape), firewall), 40, &mut Rng::with_seed(1));
        assert!(promised <= 90, "{} under {firewall}: {longest} rules, of at most {promised}", shape(1));
    }
}

#[test]
fn one_more_subscriber_leaves_nearly_all_chains_alone() {
    let chains = |skipped: u32| {
        let hosts = (0..2000).map(|n| format!("{{src: 10.{}.{}.{}}}", u32::from(n == skipped), n / 200, n % 200));
        let compiled = input(&policy_of(hosts, "iptables")).compile(&Features::default(), &Default::default(), &[]);
        compiled.state.firewall[&Table::Iptables].chains.clone()
    };
    let (before, after) = (chains(u32::MAX), chains(700));
    let changed = after.iter().filter(|(name, rules)| before.get(*name) != Some(rules)).count();
    assert!(changed <= 15 && before.len() > 300, "{changed} of {}", before.len());
}
