//! Saving and reloading as an administrator does, and counters that outlive a class.

mod host {
    use crate::status::{NESTED, datagram, figure};
    use crate::support::*;

    #[test]
    #[ignore]
    fn status_and_doctor_foretell_the_next_reconnect() {
        let host = Namespace::with_wan();
        let policy = |rate: &str| NESTED.replace("2mbit", rate);
        let outcome = || host.qosctl("status --format json").json()["reconnect"][0]["outcome"].clone();
        let has_rate = |rate: &str| host.tc("class show dev wan0").contains(&format!("root rate {rate}"));
        host.apply(&policy("100mbit"));
        assert!(host.qosctl("status --interval 100ms").success().contains("wan0: no file in the configuration"));
        assert!(host.qosctl("doctor").success().contains("note (reconnect)"));

        host.qosctl_with("apply --save --confirm 60s", &policy("200mbit")).success();
        let planned = host.qosctl("rollback --dry-run").expect_code(1).stdout;
        assert!(planned.contains("rate 200 Mbit → 100 Mbit") && has_rate("200Mbit"), "{planned}");
        assert!(!host.path("config").exists());
        assert!(host.qosctl("confirm").success().contains("Saved as"));
        assert_eq!(outcome(), "same");
        host.qosctl("diff").expect_code(0);

        host.write("config/policy.yaml", &policy("300mbit"));
        assert_eq!(outcome(), "different");
        assert!(
            host.qosctl("status --format prometheus").success().contains("reconnect_differs{interface=\"wan0\"} 1")
        );
        assert!(host.qosctl("doctor").expect_code(1).stdout.starts_with("reconnect: wan0: the next reconnect"));
        assert!(host.qosctl("diff --format markdown").expect_code(1).stdout.contains("config/policy.yaml`"));
        host.qosctl("reload").success();
        assert!(has_rate("300Mbit") && outcome() == "same");
    }

    #[test]
    #[ignore]
    fn a_pattern_still_names_an_interface_that_is_down() {
        let host = Namespace::with_wan();
        let outcome = || host.qosctl("status --format json").json()["reconnect"][0]["outcome"].clone();
        let policy = NESTED.replace("wan0", "\"wan*\"");
        host.qosctl_with("apply --save", &policy).success();
        host.ip("link del wan0");
        assert_eq!(outcome(), "same");
        host.write("config/policy.yaml", &policy.replace("2mbit", "3mbit"));
        assert_eq!(outcome(), "different");
        host.write("config/policy.yaml", &policy.replace("wan*", "ppp*"));
        assert_eq!(outcome(), "unsaved");
    }

    #[test]
    #[ignore]
    fn status_says_why_the_live_rates_are_not_the_files() {
        let host = Namespace::with_wan();
        let text = || host.qosctl("status --interval 100ms").success();
        let set = || {
            let status = host.qosctl("status --format json").json();
            [0, 1].map(|side| status["links"][side]["has_set_rates"] == true)
        };
        let policy = NESTED.to_string() + "downlink: {rate: 9mbit, qdisc: pfifo}\n";
        host.qosctl_with("apply --save", &policy).success();
        host.qosctl("set wan0 --downlink rate=7mbit").success();
        assert_eq!((set(), text().matches("with rates from `qosctl set`").count()), ([false, true], 1));
        host.qosctl("set wan0 --reset").success();
        assert_eq!(set(), [false; 2]);

        host.write("config/policy.yaml", &policy.replace("2mbit", "3mbit"));
        host.qosctl("reload --confirm 60s").success();
        assert!(!text().contains("not confirmed"));
        host.qosctl("rollback").success();
        assert!(text().contains("config/policy.yaml was tried and not confirmed"), "{}", text());
        assert!(host.qosctl("doctor").stdout.contains("note (reconnect)"));
        host.qosctl("reload").success();
        assert!(!text().contains("not confirmed"));
    }

    #[test]
    #[ignore]
    fn a_sets_file_is_saved_with_its_policy_and_read_again_on_reload() {
        let host = Namespace::with_wan();
        let status = || host.qosctl("status --format json").json();
        let has_rule_for = |network: &str| (host.run("iptables-save") + &host.run("ipset save")).contains(network);
        host.write("cloud.txt", "198.18.7.0/24\n");
        host.write("new.yaml", &(NESTED.replace("dport: 443", "dst: cloud") + "sets: {cloud: {file: cloud.txt}}"));
        host.qosctl(&format!("apply --save --confirm 60s {}", host.path("new.yaml").display())).success();
        // What was tried is what is saved.
        host.write("cloud.txt", "nonsense");
        assert!(host.qosctl("confirm").success().contains("config/cloud.txt"));
        assert_eq!(status()["reconnect"][0]["outcome"], "same");
        host.qosctl("diff").expect_code(0);

        host.write("config/cloud.txt", "198.18.7.0/24\n198.18.9.0/24\n");
        assert_eq!(status()["reconnect"][0]["outcome"], "different");
        assert!(status()["sets"][0]["entries"] == 1 && !has_rule_for("198.18.9.0/24"));
        host.qosctl("reload").success();
        assert!(status()["sets"][0]["entries"] == 2 && has_rule_for("198.18.9.0/24"));

        std::fs::remove_file(host.path("config/cloud.txt")).unwrap();
        assert_eq!(status()["reconnect"][0]["outcome"], "broken");
        assert!(host.qosctl("reload").expect_code(2).stderr.contains("config/cloud.txt"));
        host.qosctl("rollback").success();
        assert!(has_rule_for("198.18.7.0/24") && !has_rule_for("198.18.9.0/24"));
    }

    #[test]
    #[ignore]
    fn a_parent_keeps_the_counts_of_a_child_that_goes() {
        let site = Site::direct();
        let host = &site.gateway;
        let read = || {
            let status = host.qosctl("status --format json --no-drift").json();
            ["bytes", "packets", "drops"].map(|field| figure(&status, "office", field))
        };
        let overflow_voice = || {
            let sender = RawSender::new(&site.lan);
            (0..80).for_each(|_| sender.send(&datagram(5060).ip_length(100)));
            sleep(0.3);
            read()
        };
        host.apply(NESTED);
        let first = overflow_voice();
        assert!(first[2] > 0.0, "{first:?}");
        host.apply(&NESTED.replace("name: voice", "name: calls"));
        assert_eq!(read(), first);

        host.qosctl_with("apply --confirm 60s", NESTED).success();
        let second = overflow_voice();
        assert_eq!(second[1] + second[2], 160.0);
        host.qosctl("rollback").success();
        assert_eq!(read(), second);

        host.qosctl("clear").success();
        host.apply(NESTED);
        assert_eq!(read(), [0.0; 3]);
    }
}
