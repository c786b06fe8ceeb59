//! Other tools' words, and addresses that two classes list.

use crate::{classes, compile, qosctl, uplink};

#[test]
fn another_tools_word_is_answered_with_ours() {
    let class = |keys: &str| classes(&[&format!("name: a, mark: 1, {keys}")]);
    let entry = |keys: &str| classes(&[&format!("name: a, match: [{{{keys}}}]")]);
    let rate = |text: &str| format!("interface: wan0\nuplink:\n  rate: {text}\n");
    for (policy, ours) in [
        (class("max: 5mbit"), "`ceil: 5mbit`"),
        (class("min: 1mbit"), "`rate: 1mbit`"),
        (class("commit: 1mbit"), "`rate: 1mbit`"),
        (class("default: true"), "`default: NAME`"),
        (class("priority: 1"), "`prio: 0`"),
        (classes(&["name: a, per_host: {network: 10.0.0.0/30, max: 1mbit}"]), "`ceil: 5mbit`"),
        (uplink("overhead: 18"), "`link: {overhead: 18"),
        (uplink("") + "overhead: 18\n", "`link: {overhead: 18"),
        (uplink("") + "iface: wan0\n", "`interface: wan0`"),
        (uplink("") + "DOWNRATE: 90000\n", "`downlink: {rate"),
        (entry("iface: lan0"), "`from: lan0`"),
        (entry("dest-port: 80"), "`dport: "),
        (entry("domain: video.example"), "{domains: ["),
        (entry("ipset: video"), "{external: true}"),
        (rate("19000"), "`19000kbit` for 19 Mbit"),
        (rate("{{ up }}"), "no variables"),
        (rate("{{ up }}mbit"), "no variables"),
        (rate("\"{{ up }}\""), "no variables"),
        (rate("${UP}kbit"), "no variables"),
        (rate("$UP"), "no variables"),
    ] {
        let run = qosctl("check -", &policy);
        assert!(run.code == 2 && run.stderr.contains(ours), "{policy}{}", run.stderr);
    }
}

#[test]
fn what_a_kernel_would_refuse_is_an_error() {
    for (queue, words) in [
        ("sfq, quantum: 255", "256 B"),
        ("sfq, flows: 1, depth: 1", "raise `flows` or `depth`"),
        ("fq, initial_quantum: 2m", "1 M"),
        ("tbf, burst: 1000", "would drop every full packet"),
    ] {
        let run = qosctl("check -", uplink(&format!("qdisc: {{kind: {queue}}}")));
        assert!(run.code == 2 && run.stderr.contains(words), "{queue}: {}", run.stderr);
    }
}

#[test]
fn a_small_mtu_does_not_make_tbf_drop_the_devices_full_packets() {
    let policy =
        |tbf: &str| format!("{{interface: wan0, mtu: 576, uplink: {{rate: 1mbit, scheduler: tbf, tbf: {{{tbf}}}}}}}");
    let batch = compile("tc", policy("peakrate: 2mbit"));
    assert!(batch.contains("burst 1514") && batch.contains("mtu 1514"), "{batch}");
    assert!(qosctl("check -", policy("burst: 1000")).stderr.contains("tbf drops packets above its burst"));
}

fn warnings(first: &str, second: &str) -> String {
    let policy = classes(&[&format!("name: a, match: [{first}]"), &format!("name: b, match: [{second}]")]);
    let run = qosctl("check -", policy);
    assert_eq!(run.code, 0, "{}", run.stderr);
    run.stderr
}

#[test]
fn an_address_that_an_earlier_class_takes_is_named() {
    insta::assert_snapshot!(warnings("{src: [100.64.0.1, 100.64.0.7]}", "{src: [100.64.0.7, 100.64.0.9]}"));
    for (first, second, address) in [
        ("{src: 10.0.0.7}", "{src: [10.0.0.6, 10.0.0.7]}", "10.0.0.7"),
        ("{dst: 10.0.0.0/24}", "{dst: [10.0.1.1, 10.0.0.128/25], dport: 22}", "10.0.0.128/25"),
        ("{host: 'fd00::3'}", "{host: [10.0.0.3, 'fd00::3']}", "fd00::3"),
        ("{src: 10.0.0.2}, {src: 10.0.0.3}", "{src: [10.0.0.2/31, 10.0.0.9]}", "10.0.0.2/31"),
    ] {
        let said = warnings(first, second);
        assert!(said.contains(&format!("{address} never reaches `b`")), "{first} before {second}: {said}");
    }
}

#[test]
fn an_address_that_keeps_some_of_its_packets_is_not() {
    for (first, second) in [
        ("{src: 10.0.0.0}", "{src: [10.0.0.0/24, 10.0.9.1]}"),
        ("{src: 10.0.0.7}", "{src: [10.0.0.6/31, 10.0.9.1]}"),
        ("{src: 10.0.0.7, dport: 22}", "{src: [10.0.0.7, 10.0.0.9]}"),
        ("{src: 10.0.0.7}", "{host: [10.0.0.7, 10.0.0.9]}"),
        ("{src: 10.0.0.7}", "{src: 10.0.0.0/24, not: {src: [10.0.0.7, 10.0.0.9]}}"),
        ("{src: 10.0.0.1}", "{src: 10.0.0.7}, {src: [10.0.0.7, 10.0.0.9]}"),
    ] {
        assert_eq!(warnings(first, second), "", "{first} before {second}");
    }
}

#[test]
fn two_long_lists_give_one_warning_with_a_count() {
    let list = |from: u32| {
        let addresses = (from..from + 20_000).map(|host| std::net::Ipv4Addr::from((10 << 24) + 2 * host).to_string());
        format!("{{src: [{}]}}", Vec::from_iter(addresses).join(",\n        "))
    };
    let said = warnings(&list(0), &list(10_000));
    assert!(said.matches("[Q033]").count() == 1 && said.contains("9999 more"), "{said}");
}

#[test]
fn a_name_that_no_interface_would_have_is_reported() {
    for (name, ours) in [
        ("!lan0", "inside `not`"),
        ("^lan0", "inside `not`"),
        ("-lan0", "inside `not`"),
        ("lan0,lan1", "write a list"),
        ("10.0.0.1", "`src`"),
        ("lan0.7@lan0", "the `@`"),
        ("$LAN", "no variables"),
        ("“lan0”", "quotes"),
    ] {
        let as_source = classes(&[&format!("name: a, match: [{{from: \"{name}\"}}]")]);
        for policy in [as_source, format!("interface: \"{name}\"\nuplink: {{rate: 1mbit}}")] {
            let run = qosctl("check --strict -", &policy);
            assert!(run.code != 0 && run.stderr.contains(ours), "{name}: {}", run.stderr);
        }
    }
}

#[test]
fn what_is_valid_and_cannot_be_meant_fails_a_strict_check() {
    let entry = |keys: &str| classes(&[&format!("name: a, match: [{{{keys}}}]")]);
    let set = |set: &str| entry("dst: s") + &format!("sets: {{s: {set}}}\n");
    let via = "downlink: {rate: 50mbit, mirror: true, via: lan0}\n";
    for (policy, words) in [
        (entry("from: guest0") + via, "do not leave by `lan0`"),
        (entry("from: 'guest?'"), "a final `*`"),
        (entry("from: any"), "name the interfaces"),
        (entry("from: __LAN__"), "no variables"),
        (entry("cgroup: '!system.slice'"), "inside `not`"),
        (entry("cgroup: backup.service"), "system.slice/backup.service"),
        (entry("cgroup: session-1.scope"), "a unit's name"),
        (entry("mac: '00:00:00:00:00:00'"), "no device's address"),
        (set("{domains: [list.csv]}"), "is a file"),
        (entry("from: lan0, user: 0"), "both forwarded"),
        (entry("local: false, cgroup: a.slice"), "both forwarded"),
        (entry("mac: 'ff:ff:ff:ff:ff:ff'"), "sends nothing"),
        (entry("dscp: 0xb8"), "write `ef`"),
        (entry("src: 10.0.0.0/255.255.255.0"), "write `10.0.0.0/24`"),
        (entry("src: '::3/64'"), "::3/::ffff:ffff:ffff:ffff"),
        (entry("dport: 1") + "sets: {s: [10.0.0.1]}\n", "no entry names the set"),
        (set("[1.2.3.4/2]"), "host bits"),
        (set("[video.test]"), "{domains: [video.test]}"),
        (set("{domains: [netflix]}"), "the whole domain"),
        (classes(&["name: a, mark: 1, down: 30mbit"]), "down: {ceil: 30mbit}"),
        (classes(&["name: a, mark: 1, set_dscp: ef, qdisc: {kind: cake, wash: true}"]), "would erase"),
    ] {
        let run = qosctl("check --strict -", &policy);
        assert!(run.code != 0 && run.stderr.contains(words), "{policy}{}", run.stderr);
    }
    assert_eq!(qosctl("check --strict -", &(entry("from: lan0.20") + via)).code, 0);
}
