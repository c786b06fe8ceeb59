//! Importing what qosctl applied shows no difference from it.

use crate::common::random::{Generator, Variety};
use crate::support::*;

fn with_two_wans() -> Namespace {
    let host = Namespace::with_wan();
    host.ip("link add wan1 type veth peer name peer1");
    host
}

#[track_caller]
fn assert_round_trip(host: &Namespace, policy: &str) -> String {
    host.apply(policy);
    let imported = host.qosctl("import wan0").expect_code(0);
    let diff = host.qosctl_with("diff --verbose", &imported.stdout);
    let story = format!("{policy}\nwas imported as\n{}{}{}", imported.stdout, diff.stdout, diff.stderr);
    assert_eq!((diff.code, imported.stderr.as_str()), (0, ""), "{story}");
    imported.stdout
}

/// Each on top of the one before, as a machine's history would have it.
fn examples(names: &[String], firewall: &str) {
    let host = with_two_wans();
    for name in names {
        let policy: String =
            example(name).lines().filter(|line| !line.starts_with("firewall:")).flat_map(|line| [line, "\n"]).collect();
        assert_round_trip(&host, &format!("firewall: {firewall}\n{policy}"));
        println!("  {name} under {firewall}");
    }
}

fn random_policies(variety: Variety, count: u64) {
    for seed in 0..count {
        assert_round_trip(&with_two_wans(), &Generator::new(seed, variety).policy().yaml());
    }
}

#[test]
#[ignore]
fn an_example_comes_back_under_each_firewall() {
    examples(&["office".into()], "iptables");
    examples(&["home-dsl".into()], "nftables");
}

mod long {
    use super::*;

    const LARGEST: &str = "subscribers";

    #[test]
    #[ignore]
    fn every_other_example_comes_back_under_both_firewalls() {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap();
        let names = files.filter_map(|file| Some(file.ok()?.file_name().to_str()?.strip_suffix(".yaml")?.to_string()));
        let mut names: Vec<String> = names.collect();
        names.retain(|name| name != LARGEST);
        names.sort();
        for firewall in ["iptables", "nftables"] {
            examples(&names, firewall);
        }
    }

    #[test]
    #[ignore]
    fn the_largest_example_comes_back_under_both_firewalls() {
        for firewall in ["iptables", "nftables"] {
            examples(&[LARGEST.into()], firewall);
        }
    }

    #[test]
    #[ignore]
    fn random_policies_of_every_kind_come_back() {
        random_policies(Variety { interfaces: &["wan0", "wan1"], ..Variety::everything() }, lab_setting("SAMPLES", 20));
    }
}

mod host {
    use super::*;

    #[test]
    #[ignore]
    fn many_addresses_come_back_from_trees_of_chains() {
        let list = |network: &str| (1..=40).map(|host| format!("{network}.{host}")).collect::<Vec<_>>().join(", ");
        for firewall in ["iptables", "nftables"] {
            let policy = format!(
                "interface: wan0\nfirewall: {firewall}\nuplink:\n  rate: 100mbit\n  classes:
    - {{name: printer, rate: 1mbit, match: [{{src: 10.0.8.5}}]}}
    - {{name: guests, rate: 10mbit, per_host: {{network: 10.0.8.0/27, ceil: 1mbit}}}}
    - {{name: ssh, rate: 1mbit, match: [{{dport: 22}}]}}
    - {{name: peers, rate: 10mbit, match: [{{host: [{}]}}]}}
    - {{name: other}}\n",
                list("10.1.0")
            );
            let imported = assert_round_trip(&Namespace::with_wan(), &policy);
            assert!(imported.contains("per_host: {network: 10.0.8.0/27, ceil: 1mbit}"), "{imported}");
        }
    }

    #[test]
    #[ignore]
    fn random_policies_come_back() {
        random_policies(Variety::small_kernel(), lab_setting("SAMPLES", 12));
    }

    #[test]
    #[ignore]
    fn it_goes_by_the_kernel_and_not_by_the_journal() {
        let host = Namespace::with_wan();
        host.apply(&example("first-contact"));
        let web = &host.classes("uplink")["web"].classid;
        host.tc(&format!("class change dev wan0 classid {web} htb rate 100kbit ceil 300kbit prio 1"));
        std::fs::remove_dir_all(host.path("state")).unwrap();

        let imported = host.qosctl("import wan0").success();
        assert!(imported.contains("name: web") && imported.contains("ceil: 300kbit"), "{imported}");
        assert!(imported.contains("{proto: tcp, sport: 80}"), "{imported}");
    }

    #[test]
    #[ignore]
    fn a_respelt_match_is_no_difference_and_a_changed_one_is() {
        let host = Namespace::with_wan();
        let policy = |entries| example("first-contact").replace("{proto: tcp, sport: 80}", entries);
        host.apply(&policy("{dport: 53}"));
        host.qosctl_with("diff", &policy("{proto: tcp, dport: 53}, {proto: udp, dport: 53}")).expect_code(0);
        let changed = host.qosctl_with("diff", &policy("{dport: 54}")).expect_code(1);
        assert!(changed.stdout.contains("{dport: 54}"), "{}", changed.stdout);
    }

    #[test]
    #[ignore]
    fn it_refuses_what_it_cannot_read() {
        let host = Namespace::with_wan();
        for (outcome, cause) in [
            (host.qosctl("import wan0"), "has no shaping"),
            (host.qosctl("import wan1"), "did you mean `wan0`"),
            (host.qosctl_unprivileged("import wan0", ""), "needs root"),
        ] {
            let outcome = outcome.expect_code(2);
            assert!(outcome.stderr.contains(cause) && outcome.stdout.is_empty(), "{}", outcome.stderr);
        }
    }
}
