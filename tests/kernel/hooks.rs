//! `qosctl hook`, through the lives of devices and policy files.

mod host {
    use crate::support::*;
    use std::fs::{self, File, Permissions};
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::os::unix::net::UnixDatagram;

    /// A root, an ifb and firewall rules.
    fn policy(interface: &str, mbit: u32) -> String {
        format!(
            "interface: {interface}
uplink:
  rate: {mbit}mbit
  qdisc: pfifo
  classes: [{{name: ssh, match: [{{proto: tcp, dport: 22}}]}}, {{name: other}}]
downlink: {{rate: 50mbit, qdisc: pfifo}}
"
        )
    }

    fn gateway() -> Namespace {
        let host = Namespace::with_wan();
        host.write("config/wan0.yaml", &policy("wan0", 10));
        host
    }

    fn add_device(host: &Namespace, name: &str) {
        host.ip(&format!("link add {name} type veth peer name p{name}\nlink set {name} up"));
    }

    fn generations(host: &Namespace) -> usize {
        host.qosctl("history --format json").json()["generations"].as_array().unwrap().len()
    }

    fn is_shaped_to(host: &Namespace, device: &str, mbit: u32) -> bool {
        host.tc(&format!("class show dev {device}")).contains(&format!("rate {mbit}Mbit ceil {mbit}Mbit"))
    }

    #[track_caller]
    fn assert_silent(outcome: Outcome) {
        assert_eq!((outcome.code, outcome.stdout + &outcome.stderr), (0, String::new()));
    }

    /// Runs a hook while the lock is held, with firewall programs that leave a trace.
    #[track_caller]
    fn assert_idle(host: &Namespace, arguments: &str) {
        let trace = host.path("trace");
        for name in ["iptables-save", "iptables-restore", "ip6tables-save", "ip6tables-restore", "nft", "ipset"] {
            let spy = host.write(&format!("spies/{name}"), &format!("#!/bin/sh\n: >{}\n", trace.display()));
            fs::set_permissions(spy, Permissions::from_mode(0o755)).unwrap();
        }
        let inode = host.enter(|| fs::metadata("/proc/thread-self/ns/net").unwrap().ino());
        fs::create_dir_all("/run/qosctl").unwrap();
        let lock = File::create(format!("/run/qosctl/{inode}.lock")).unwrap();
        lock.lock().unwrap();
        let spies = host.path("spies");
        assert_silent(host.try_run(&format!("timeout 10 env PATH={} {QOSCTL} hook {arguments}", spies.display())));
        assert!(!trace.exists(), "the hook ran a firewall program");
    }

    #[test]
    #[ignore]
    fn an_interface_with_no_policy_costs_no_lock_and_no_program() {
        let host = Namespace::with_wan();
        assert_idle(&host, "wan0");
        host.write("config/wan0.yaml", &policy("wan0", 10));
        host.qosctl("hook wan0").success();
        for arguments in ["peer0", "--down peer0", "absent0"] {
            assert_idle(&host, arguments);
        }
        // The first event after a device has gone sweeps, and later ones know that.
        host.ip("link del wan0");
        host.qosctl("hook lo").success();
        assert_idle(&host, "lo");
    }

    #[test]
    #[ignore]
    fn twenty_hooks_at_once_give_one_apply_and_one_generation() {
        let host = gateway();
        let hooks: Vec<_> = (0..20).map(|_| host.spawn("qosctl hook wan0")).collect();
        let said: Vec<String> = hooks.into_iter().map(|hook| hook.finish().success()).collect();
        let count = |verb: &str| said.iter().filter(|text| text.contains(verb)).count();
        assert_eq!((count("Applied"), count("No change"), generations(&host)), (1, 19, 1));
        assert_eq!(host.run("iptables-save -t mangle").matches("-A POSTROUTING").count(), 1);
        assert!(is_shaped_to(&host, "wan0", 10));
    }

    #[test]
    #[ignore]
    fn a_link_that_flaps_leaves_nothing_and_adds_no_history() {
        let host = Namespace::with_wan();
        host.write("config/wan0.yml", &(policy("wan0", 10) + "device: {txqueuelen: 77}\n"));
        let bare = host.snapshot();
        host.qosctl("hook wan0").success();
        let shaped = host.snapshot();
        assert!(shaped.links.contains("qos-wan0") && shaped.firewall.contains("QOSCTL"));

        host.qosctl("hook --down wan0").success();
        host.snapshot().assert_same(&bare);
        host.qosctl("hook wan0").success();
        host.snapshot().assert_same(&shaped);

        for hears_of_it in [true, false] {
            host.ip("link del wan0");
            if hears_of_it {
                host.qosctl("hook --down wan0").success();
                host.snapshot().assert_same(&Namespace::new("empty").snapshot());
            }
            host.ip("link add wan0 type veth peer name peer0\nlink set peer0 up\nlink set wan0 up");
            host.qosctl("hook wan0").success();
            host.snapshot().assert_same(&shaped);
        }
        assert_eq!(generations(&host), 1);
    }

    #[test]
    #[ignore]
    fn a_renamed_device_loses_its_old_policy() {
        let rename = "link set wan0 down\nlink set wan0 name lan0\nlink set lan0 up";
        let (host, untouched) = (gateway(), Namespace::with_wan());
        host.qosctl("hook wan0").success();
        host.ip(rename);
        untouched.ip(rename);
        host.qosctl("hook lan0").success();
        host.snapshot().assert_same(&untouched.snapshot());
    }

    #[test]
    #[ignore]
    fn a_policy_applied_by_hand_lasts_as_long_as_its_device() {
        let host = Namespace::with_wan();
        let bare = host.snapshot();
        host.apply(&policy("wan0", 10));
        let shaped = host.snapshot();
        assert_silent(host.qosctl("hook --down wan0"));
        assert_silent(host.qosctl("hook wan0"));
        host.snapshot().assert_same(&shaped);

        host.ip("link del wan0\nlink add wan0 type veth peer name peer0\nlink set peer0 up\nlink set wan0 up");
        host.qosctl("hook wan0").success();
        host.snapshot().assert_same(&bare);
    }

    #[test]
    #[ignore]
    fn only_the_interfaces_own_copy_of_a_list_is_applied() {
        let host = Namespace::with_wan();
        add_device(&host, "wan1");
        host.write("config/all.yaml", &policy("[wan0, wan1, wan2]", 10));
        host.qosctl("hook wan1").success();
        assert_eq!([is_shaped_to(&host, "wan0", 10), is_shaped_to(&host, "wan1", 10)], [false, true]);
    }

    #[test]
    #[ignore]
    fn members_of_a_shared_budget_come_and_go() {
        let host = Namespace::with_wan();
        host.write("config/both.yaml", &(policy("[wan0, wan1]", 10) + "shared: true\ndevice: {txqueuelen: 77}\n"));
        host.qosctl("hook wan0").success();
        let alone = host.snapshot();
        add_device(&host, "wan1");
        host.qosctl("hook wan1").success();
        let (both, history) = (host.snapshot(), generations(&host));
        assert_eq!(both.tc.matches("Redirect to device qsu-").count(), 2, "{both:?}");

        host.qosctl("hook --down wan1").success();
        host.ip("link del wan1");
        host.snapshot().assert_same(&alone);
        host.qosctl("hook wan0").success();
        add_device(&host, "wan1");
        host.qosctl("hook wan1").success();
        host.snapshot().assert_same(&both);
        assert_eq!(generations(&host), history);
    }

    #[test]
    #[ignore]
    fn broken_files_stop_only_their_own_interfaces() {
        let host = gateway();
        add_device(&host, "wan1");
        add_device(&host, "wan2");
        host.write("config/a.yaml", "interface: wan1\nuplink: {rate: 10mbps}\n");
        host.write("config/b.yaml", "interface: wan2\nuplink: {rate: [\n");
        fs::write(host.path("config/c.yaml"), b"\xff").unwrap();
        for ignored in [".wan0.yaml", "wan0.yaml~", "wan0.yaml.dpkg-old", "old.yaml/wan0.yaml"] {
            host.write(&format!("config/{ignored}"), &policy("wan0", 20));
        }

        let said = host.qosctl("hook wan0").expect_code(0).stderr;
        assert!(["a.yaml", "b.yaml", "c.yaml"].iter().all(|file| said.contains(file)), "{said}");
        assert!(is_shaped_to(&host, "wan0", 10));
        let before = host.snapshot();
        assert!(host.qosctl("hook wan1").expect_code(2).stderr.contains("a.yaml:2:"));
        assert!(host.qosctl("hook wan2").expect_code(2).stderr.contains("b.yaml:2:"));

        // Going down keeps what the broken file could not bring back.
        host.write("config/wan0.yaml", "interface: wan0\nuplink: {rate: fast}\n");
        host.qosctl("hook --down wan0").success();
        host.qosctl("hook wan0").expect_code(2);
        host.snapshot().assert_same(&before);
    }

    #[test]
    #[ignore]
    fn two_files_for_one_interface_are_refused_in_syslog_too() {
        let host = gateway();
        host.write("config/100%s.yaml", &policy("[wan0, wan1]", 20));
        let before = host.snapshot();
        let log = UnixDatagram::bind(host.path("log")).unwrap();
        log.set_nonblocking(true).unwrap();
        // Each command has a mount namespace of its own, so this /dev is nobody else's.
        let script =
            format!("mount -t tmpfs dev /dev; ln -s {} /dev/log; qosctl hook wan0", host.path("log").display());
        let said = Outcome::of(host.command("sh").args(["-ec", &script]), "").expect_code(2).stderr;
        host.snapshot().assert_same(&before);

        let mut buffer = [0; 1000];
        let length = log.recv(&mut buffer).unwrap();
        let entry = String::from_utf8_lossy(&buffer[..length]);
        assert!(entry.starts_with("<27>") && entry.contains(" qosctl["), "not from qosctl at daemon.err: {entry}");
        for text in [&*entry, &said] {
            assert!(text.contains("100%s.yaml") && text.contains("wan0.yaml"), "{text}");
        }
    }

    #[test]
    #[ignore]
    fn a_reconnect_keeps_the_change_on_trial_and_its_timer() {
        let host = gateway();
        host.qosctl("hook wan0").success();
        let confirmed = host.snapshot();
        host.qosctl_with("apply --confirm 4s", &policy("wan0", 20)).success();

        host.qosctl("hook --down wan0").success();
        host.ip("link del wan0\nlink add wan0 type veth peer name peer0\nlink set peer0 up\nlink set wan0 up");
        assert!(host.qosctl("hook wan0").expect_code(0).stderr.contains("awaits confirmation"));
        assert!(is_shaped_to(&host, "wan0", 20));
        wait_until("the timer reverts", || is_shaped_to(&host, "wan0", 10));
        host.qosctl("confirm").expect_code(2);
        host.snapshot().assert_same(&confirmed);
    }

    #[test]
    #[ignore]
    fn a_file_that_was_not_confirmed_does_not_come_back() {
        let host = gateway();
        host.qosctl("hook wan0").success();
        let file = host.write("config/wan0.yaml", &policy("wan0", 20));
        host.qosctl(&format!("apply --confirm 60s {file}")).success();
        host.qosctl("rollback").success();

        host.qosctl("hook --down wan0").success();
        assert!(host.qosctl("hook wan0").expect_code(0).stderr.contains("not confirmed"));
        assert!(is_shaped_to(&host, "wan0", 10));
        host.write("config/wan0.yaml", &policy("wan0", 30));
        host.qosctl("hook wan0").success();
        assert!(is_shaped_to(&host, "wan0", 30));
    }

    #[test]
    #[ignore]
    fn a_revert_spares_another_link_that_came_back_meanwhile() {
        let host = gateway();
        host.write("config/wan1.yaml", &policy("wan1", 5));
        add_device(&host, "wan1");
        host.qosctl("hook wan0").success();
        host.qosctl("hook wan1").success();
        let before = host.snapshot();

        host.ip("link del wan1");
        host.qosctl("hook --down wan1").success();
        host.qosctl_with("apply --confirm 60s", &policy("wan0", 20)).success();
        add_device(&host, "wan1");
        host.qosctl("hook wan1").success();
        host.qosctl("rollback").success();
        host.snapshot().assert_same(&before);
    }

    #[test]
    #[ignore]
    fn someone_elses_root_needs_force() {
        let host = gateway();
        host.tc("qdisc add dev wan0 root handle 1: pfifo");
        assert!(host.qosctl("hook wan0").expect_code(2).stderr.contains("--force"));
        host.qosctl("hook --force wan0").success();
        assert!(is_shaped_to(&host, "wan0", 10));
    }
}
