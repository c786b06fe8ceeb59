use super::{OFFICE, assert_refused, json};
use crate::{classes, qosctl, uplink};

/// Each class's kbit/s, in file order.
#[track_caller]
fn rates(load: &str, policy: &str) -> Vec<u64> {
    let answer = json(&format!("simulate - {load}"), policy);
    let classes = answer["classes"].as_array().unwrap().iter();
    classes.map(|class| (class["bits_per_second"].as_u64().unwrap() + 500) / 1000).collect()
}

#[test]
fn the_table_shows_rates_and_delays() {
    insta::assert_snapshot!(qosctl("simulate - voice=80kbit@200 web=max other=max", OFFICE).stdout);
}

#[test]
fn spare_bandwidth_goes_by_prio_and_then_by_quantum() {
    // As measured in docs/measurements.md.
    let home = include_str!("../../../examples/home-dsl.yaml");
    assert_eq!(rates("", home), [320, 160, 160, 160, 800]);
    assert_eq!(rates("ssh=max http=max other=max", home), [0, 0, 160, 640, 800]);
    assert_eq!(rates("ssh=max other=max", home), [0, 0, 480, 1120, 0]);

    let policy =
        classes(&["name: a, rate: 1mbit, quantum: 6000, mark: 1", "name: b, rate: 1mbit, quantum: 2000, mark: 2"]);
    assert_eq!(rates("a=max b=max", &policy), [7000, 3000, 0]);
    assert_eq!(rates("a=20% b=max", &policy), [2000, 8000, 0]);
}

#[test]
fn a_parents_own_rate_comes_before_an_outsiders_prio() {
    let policy = classes(&[
        "name: urgent, rate: 1mbit, prio: 0, mark: 1",
        "name: office, rate: 6mbit, prio: 7, classes: [{name: a, mark: 2}, {name: b, mark: 3}]",
        "name: lan, separate: true, rate: 100mbit, mark: 4",
    ]);
    assert_eq!(rates("urgent=max a=max lan=max", &policy), [4000, 6000, 6000, 0, 100_000, 0]);
    assert_eq!(rates("office=4mbit", &policy), [0, 4000, 2000, 2000, 0, 0]);
    assert_eq!(rates("office=4mbit a=1mbit", &policy), [0, 5000, 1000, 4000, 0, 0]);
}

#[test]
fn a_ceiling_that_cuts_turns_short_costs_a_class_its_share() {
    let entry = |leaf, rate, ceil| {
        format!("{{name: leaf{leaf}, rate: {rate}%, ceil: {ceil}%, match: [{{proto: udp, dport: 500{leaf}}}]}}")
    };
    let leaves = [entry(0, 21, 51), entry(1, 26, 54), entry(2, 8, 100)].join(", ");
    let policy =
        format!("{{interface: wan0, link: ethernet, uplink: {{rate: 1mbit, default: leaf0, classes: [{leaves}]}}}}");
    // The lab's kernel gave these. In proportion to its rate, the last would get 145.
    let measured = [369, 436, 195];
    let predicted = rates("leaf0=max@600 leaf1=max leaf2=max", &policy);
    assert!(predicted.iter().zip(measured).all(|(ours, real)| ours.abs_diff(real) < 15), "{predicted:?}");
}

#[test]
fn with_many_borrowers_it_says_that_the_shares_are_ideal() {
    let policy = classes(&["name: hosts, per_host: {network: 10.0.0.0/25}"]);
    let is_idealized = |load| json(&format!("simulate - {load}"), &policy)["idealized"] == true;
    assert_eq!(["hosts=max", "", "hosts/10.0.0.1=max"].map(is_idealized), [true, false, false]);
    assert_eq!(rates("hosts=max", &policy)[..2], [10_000, 78]);
}

#[test]
fn small_packets_pay_the_links_overhead() {
    // 200 B and 40 B of overhead fill five ATM cells of 53 B.
    let policy = classes(&[]) + "link: pppoe-llcsnap\n";
    assert_eq!(rates("rest=80kbit@200", &policy), [106]);
    assert_eq!(json("simulate - rest=max@200", &policy)["classes"][0]["ip_bits_per_second"], 7_547_170);
}

#[test]
fn other_schedulers_are_answered_or_declined() {
    let three = "classes: [{name: a, rate: 1mbit, mark: 1}, {name: b, rate: 3mbit, mark: 2}, {name: c}]";
    for scheduler in ["hfsc", "qfq"] {
        assert_eq!(
            rates("a=max b=max c=2mbit", &uplink(&format!("scheduler: {scheduler}\n{three}"))),
            [2000, 6000, 2000]
        );
    }
    for scheduler in ["tbf", "cake"] {
        assert_eq!(rates("default=20mbit", &uplink(&format!("scheduler: {scheduler}"))), [10_000]);
    }
    let limited = "qdisc: {kind: tbf, rate: 500kbit}";
    assert_eq!(rates("", &uplink(&format!("scheduler: none\n{limited}"))), [500]);
    assert_eq!(rates("a=max", &uplink(&format!("{limited}\n{three}"))), [500, 0, 0]);
    for lines in
        ["scheduler: none", "qdisc: {kind: fq, maxrate: 1mbit}", &format!("scheduler: hfsc\n{limited}\n{three}")]
    {
        assert_refused("simulate -", &uplink(lines), "cannot tell");
    }
}

#[test]
fn a_bad_load_is_refused() {
    for (load, words) in
        [("wbe=max", "did you mean `web`?"), ("web=1mbps", "bits"), ("web=lots", "`max`"), ("web=max@9", "range")]
    {
        assert_refused(&format!("simulate - {load}"), OFFICE, words);
    }
}

#[test]
fn delays_are_at_the_guaranteed_rate() {
    let policy = classes(&["name: a, rate: 160kbit, qdisc: {kind: pfifo, limit: 10}, mark: 1"]);
    let class = &json("simulate - a=max", &policy)["classes"][0];
    assert_eq!([&class["packet_delay_microseconds"], &class["worst_delay_microseconds"]], [75_700, 757_000]);
}

#[test]
fn a_quick_class_that_cannot_be_quick_draws_a_warning() {
    let warns = |entries: &[&str]| qosctl("check -", classes(entries)).stderr.contains("Q050");
    assert!(warns(&["name: a, rate: 160kbit, prio: 1, match: [{proto: udp}]"]));
    assert!(warns(&["name: a, rate: 160kbit, match: [{dscp: ef}]"]));
    assert!(!warns(&["name: a, rate: 160kbit, match: [{proto: udp}]"]));
    assert!(!warns(&["name: a, rate: 160kbit, prio: 1, match: [{proto: udp, length: 0-300}, {tcp: ack}]"]));
    assert!(!warns(&["name: a, rate: 1mbit, prio: 1, match: [{proto: udp}]"]));
    let with_spare = "classes: [{name: a, rate: 160kbit, prio: 0, mark: 1}, {name: b, rate: 1mbit}]";
    assert_eq!(qosctl("check --strict -", uplink(with_spare)).code, 0);
    assert_eq!(qosctl("check --strict examples/office.yaml examples/first-contact.yaml", "").code, 0);
}
