use std::collections::{BTreeMap, BTreeSet};

use qosctl::analyze::{Subject, classify, effects};
use qosctl::bindings::Resolver;
use qosctl::matching::Packet;
use qosctl::model::{Direction, Features};
use serde_json::{Value, json};

use super::{OFFICE, json};
use crate::common::random::{self, Edit, Generator, Variety};
use crate::{qosctl, uplink};

fn edited_office() -> String {
    OFFICE.replace("rate: 60%", "rate: 40%").replace("http, ", "")
}

#[test]
fn a_diff_tells_which_traffic_moves_and_whose_share() {
    let diff = |format| qosctl(&format!("diff examples/office.yaml - --format {format}"), edited_office()).stdout;
    let effects = |text: String, start| text[text.find(start).unwrap()..].to_string();
    insta::assert_snapshot!(effects(diff("text"), "effects") + &effects(diff("markdown"), "#### Effects"));
    let uplink = &json("diff examples/office.yaml -", &edited_office())["effects"][0];
    assert_eq!(uplink["moves"], json!([{ "from": "web", "to": "other", "example": "proto=tcp dport=80" }]));
    assert_eq!(
        uplink["shares"][0],
        json!({ "class": "other", "from_bits_per_second": 1_900_000, "to_bits_per_second": 3_800_000, "edited": false })
    );
}

#[test]
fn another_spelling_has_no_effects() {
    let respelt =
        OFFICE.replace("{proto: tcp, dport: [http, https]}", "{proto: tcp, dport: 443}, {proto: tcp, dport: 80}");
    assert_eq!(json("diff examples/office.yaml -", &respelt)["effects"], json!([]));
}

fn packet(words: &str) -> Packet {
    let mut packet = Packet::default();
    for (key, value) in words.split(' ').filter_map(|word| word.split_once('=')) {
        packet.set(key, value, &Resolver::default()).unwrap();
    }
    packet
}

fn random_packet(rng: &mut fastrand::Rng) -> Packet {
    let addresses = [
        "10.0.0.2 10.0.0.3 10.0.0.20 10.0.8.1 198.18.2.2 198.18.2.9 8.8.8.8",
        "fd00:a::2 fd00:a::3 fd00:a::20 fd00:d::2 fd00:d::9 2001:db8::1",
    ][rng.usize(..2)];
    let ports = "22 53 80 443 873 1023 3478 4000 4001 5060 40000";
    let keys = [
        ("proto", "tcp tcp udp sctp icmp gre"),
        ("src", addresses),
        ("dst", addresses),
        ("sport", ports),
        ("dport", ports),
        ("dscp", "ef cs1 af41 63"),
        ("length", "100 129 1000"),
        ("conn_bytes", "2000 64k 10mb"),
        ("from", "lan0 lan1"),
        ("user", "0 1000"),
        ("tcp", "syn data"),
    ];
    let words = keys.map(|(key, values)| {
        let value = rng.choice(values.split(' ').collect::<Vec<_>>()).unwrap();
        if rng.bool() { format!("{key}={value}") } else { String::new() }
    });
    packet(&words.join(" "))
}

#[test]
fn every_example_moves_and_every_moved_packet_is_told_of() {
    let edits =
        [Edit::Matches, Edit::Default, Edit::AddClass, Edit::RemoveClass, Edit::Reorder, Edit::Rename, Edit::PerHost];
    let (links, mut examples, mut moved) = (BTreeMap::new(), 0, 0);
    for seed in 0..150 {
        let mut generator =
            Generator::new(seed, Variety { schedulers: &["hfsc"], kinds: &[], ..Variety::everything() });
        let old = generator.policy();
        let new = (0..=seed % 3).fold(old.clone(), |sketch, _| generator.edit_by(&sketch, &edits));
        let mut inputs = [&old, &new].map(|sketch| random::input(&sketch.yaml()));
        let compiled = inputs.each_mut().map(|input| input.compile(&Features::default(), &links, &[]));
        let [before, after] =
            [0, 1].map(|side| Subject::all(inputs[side].policy.as_ref().unwrap(), &compiled[side], &links));
        for sides in before.iter().zip(&after).map(<[&Subject; 2]>::from) {
            let is_download = sides[0].section.direction == Direction::Downlink;
            let classifiers = sides.map(classify::FirstMatch::new);
            let classes = |packet: &Packet| {
                let packet = classify::completed(packet, 1500);
                [0, 1].map(|side| sides[side].name(classifiers[side].choice(&packet).class))
            };
            let found = effects::between(&[*sides[0]], &[*sides[1]]);
            assert!(found.iter().all(|effects| effects.moves_complete), "seed {seed}");
            let mut told = BTreeSet::new();
            for one in found.iter().flat_map(|effects| &effects.moves) {
                packet(&one.example).check(is_download).unwrap();
                assert_eq!(classes(&packet(&one.example)), [&one.from, &one.to], "seed {seed}: {}", one.example);
                told.insert([one.from.as_str(), one.to.as_str()]);
            }
            examples += told.len();
            for packet in (0..300).map(|_| random_packet(&mut generator.rng)) {
                let [from, to] = classes(&packet);
                if from != to && packet.check(is_download).is_ok() {
                    assert!(
                        told.contains(&[from, to]),
                        "seed {seed}: {packet} moves from {from} to {to}:\n{}{}",
                        old.yaml(),
                        new.yaml()
                    );
                    moved += 1;
                }
            }
        }
    }
    assert!(examples > 300 && moved > 1000, "{examples} examples, {moved} packets");
}

/// The search's work is bounded in proportion to the policies, so finishing shows that it scales.
#[test]
fn thousands_of_classes_are_searched_to_the_end() {
    let policy = |prefix: &str, last_port: u16| {
        let by_port = (1..=last_port).map(|port| format!("{{name: p{port}, match: [{{dport: {}}}]}}, ", port * 7));
        let hosts = format!("{{name: {prefix}, per_host: {{network: 10.0.0.0/21}}}}");
        uplink(&format!("classes: [{}{hosts}, {{name: rest}}]", by_port.collect::<String>())) + "mark_mask: 0xffff"
    };
    let directory = tempfile::tempdir().unwrap();
    let old = directory.path().join("old.yaml");
    std::fs::write(&old, policy("a", 20)).unwrap();
    let moves = |new: String| -> (Value, usize) {
        let effects = &json(&format!("diff {} -", old.display()), &new)["effects"][0];
        (effects["moves_complete"].clone(), effects["moves"].as_array().unwrap().len())
    };
    assert_eq!(moves(policy("b", 20)), (json!(true), 2048));
    assert_eq!(moves(policy("a", 21)), (json!(true), 2049));
}
