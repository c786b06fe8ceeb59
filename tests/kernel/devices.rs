//! `device`: offloads and driver queues, as ethtool and sysfs show them.

use crate::support::*;

fn policy(settings: &str) -> String {
    format!("interface: wan0\ndevice: {{{settings}}}\nuplink: {{rate: 10mbit, qdisc: pfifo}}")
}

fn offloads_and_queue(host: &Namespace) -> String {
    host.sh("ethtool -k wan0; grep -H . /sys/class/net/wan0/tx_queue_len")
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} in:\n{text}");
}

mod host {
    use super::*;

    #[test]
    #[ignore]
    fn settings_are_shown_set_released_rolled_back_and_cleared() {
        let host = Namespace::with_wan();
        let original = offloads_and_queue(&host);
        let all = policy("tso: off, gso: off, gro: on, txqueuelen: 77");
        assert_has(&host.qosctl_with("diff", &all).expect_code(1).stdout, &["tso", "gso", "gro", "txqueuelen", "77"]);

        // With no path, it can run no other program.
        let path = host.write("all.yaml", &all);
        Outcome::of(host.command(QOSCTL).env("PATH", "/nonexistent").args(["apply", &path]), "").expect_code(0);
        let changed = offloads_and_queue(&host);
        let offloads = ["tcp-segmentation-offload: off", "generic-segmentation-offload: off"];
        assert_has(&changed, &[offloads[0], offloads[1], "generic-receive-offload: on", "tx_queue_len:77"]);
        host.qosctl_with("diff", &all).expect_code(0);

        host.apply(&policy("txqueuelen: 55"));
        assert_eq!(offloads_and_queue(&host), original.replace("tx_queue_len:1000", "tx_queue_len:55"));
        host.qosctl("rollback").expect_code(0);
        assert_eq!(offloads_and_queue(&host), changed);

        host.run("ethtool -K wan0 tso on");
        assert_has(&host.qosctl_with("diff", &all).expect_code(1).stdout, &["tso"]);
        host.qosctl("clear").expect_code(0);
        assert_eq!(offloads_and_queue(&host), original);
    }

    #[test]
    #[ignore]
    fn a_failed_change_puts_the_settings_back() {
        let host = Namespace::with_wan();
        let original = offloads_and_queue(&host);
        let path = host.write("policy.yaml", &policy("tso: off, gro: on, txqueuelen: 77"));
        Outcome::of(host.command(QOSCTL).env("QOSCTL_FAULT", "half:4").args(["apply", &path]), "").expect_code(3);
        assert_eq!(offloads_and_queue(&host), original);
    }

    #[test]
    #[ignore]
    fn a_setting_that_the_device_lacks_is_refused() {
        let host = Namespace::new("host");
        host.ip("tuntap add wan0 mode tun");
        let before = host.snapshot();
        // tun lists TSO as changeable, and keeps it off.
        for (setting, key, code) in
            [("tx_ring: 64", "`tx_ring`", 2), ("bql_limit: 3028", "`bql_limit`", 2), ("tso: on", "`tso`", 3)]
        {
            let refusal = host.qosctl_with("apply", &policy(&format!("txqueuelen: 9, {setting}"))).expect_code(code);
            assert_has(&refusal.stderr, &["`wan0`", key, "remove"]);
        }
        host.snapshot().assert_same(&before);
    }
}

/// Only a real driver has a ring and BQL. The lab's emulated card is plugged into nothing.
#[test]
#[ignore]
fn the_ring_and_the_byte_queue_limit_of_a_network_card() {
    assert!(std::env::var_os("QOSCTL_LAB_KERNEL").is_some(), "this test takes the card of lab/vm");
    let host = Namespace::new("host");
    // It returns to the first namespace under this name, where a `wan0` would be in other tests' way.
    let policy = |settings| policy(settings).replace("wan0", "card0");
    let take_card = "modprobe e1000; cd /sys/bus/pci/drivers/e1000/0*/net; ip link set * netns $0 name card0";
    Outcome::of(std::process::Command::new("sh").args(["-ec", take_card, host.name()]), "").success();
    let read = || host.sh("ethtool -g card0; grep -H . /sys/class/net/card0/queues/tx-0/byte_queue_limits/limit_max");
    let original = read();

    let small = policy("tx_ring: 64, bql_limit: 3028");
    assert_has(&host.apply(&small).stdout, &["tx_ring", "bql_limit"]);
    assert_has(&read(), &["TX:\t\t64\n", "limit_max:3028\n"]);
    assert_has(&host.qosctl_with("apply", &policy("tx_ring: 5000")).expect_code(2).stderr, &["at most 4096"]);
    // The driver rounds this up.
    let rounded = host.qosctl_with("apply", &policy("tx_ring: 70")).expect_code(3).stderr;
    assert_has(&rounded, &["72"]);
    assert_has(&read(), &["TX:\t\t64\n", "limit_max:3028\n"]);
    host.qosctl("clear").expect_code(0);
    assert_eq!(read(), original);
}
