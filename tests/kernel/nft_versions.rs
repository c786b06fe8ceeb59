//! Releases of nft that list the same rule in different words.

mod host {
    use crate::common::Witness;
    use crate::common::random::{Downlinks, Generator, Variety};
    use crate::matching::{check_every_key, policy_of_every_key};
    use crate::support::*;

    /// Debian 13's.
    fn install_nft_1_1(host: &Namespace) {
        let root = unpacked("trixie");
        let libraries = format!("{root}/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let run = format!("exec {libraries}/ld-linux-* --library-path {libraries} {root}/usr/sbin/nft \"$@\"");
        assert!(host.run(&format!("{} --version", host.stand_in_for("nft", &run))).contains("v1.1."));
    }

    /// With no capability but CAP_NET_ADMIN, as under a hardened unit.
    fn qosctl_confined(host: &Namespace, arguments: &str, input: &str) -> Outcome {
        let line = format!("setpriv --bounding-set -all,+net_admin --inh-caps -all qosctl {arguments}");
        Outcome::of(&mut host.command_line(&line), input)
    }

    #[test]
    #[ignore]
    fn nft_1_1_holds_every_key_and_either_release_reads_what_the_other_loaded() {
        let (site, policy) = (Site::direct(), policy_of_every_key("nftables"));
        let (host, old_nft) = (&site.gateway, || std::fs::remove_file(site.gateway.path("bin/nft")).unwrap());
        install_nft_1_1(host);
        qosctl_confined(host, "apply -", &policy).success();
        qosctl_confined(host, "diff -", &policy).success();
        check_every_key(&site);
        old_nft();
        qosctl_confined(host, "diff -", &policy).success();

        qosctl_confined(host, "clear", "").success();
        qosctl_confined(host, "apply -", &policy).success();
        install_nft_1_1(host);
        qosctl_confined(host, "diff -", &policy).success();
        qosctl_confined(host, "diff -", &policy.replace("dport: 1002", "dport: 1003")).expect_code(1);
    }

    #[test]
    #[ignore]
    fn random_policies_are_applied_and_reverted_under_nft_1_1() {
        let host = Namespace::with_wan();
        install_nft_1_1(&host);
        let variety = Variety { firewalls: &["nftables"], downlinks: Downlinks::None, ..Variety::small_kernel() };
        let mut generator = Generator::new(1, variety);
        for _ in 0..lab_setting("SAMPLES", 25) {
            let [kept, tried] = [(); 2].map(|()| generator.policy().yaml());
            let _witness = Witness(format!("{kept}and then\n{tried}"));
            qosctl_confined(&host, "apply -", &kept).success();
            let before = host.firewall_snapshot();
            qosctl_confined(&host, "apply --confirm 60s -", &tried).success();
            qosctl_confined(&host, "rollback", "").success();
            qosctl_confined(&host, "diff -", &kept).success();
            assert_eq!(host.firewall_snapshot(), before);
        }
    }

    mod long {
        use super::*;

        #[test]
        #[ignore]
        fn debian_11s_nft_is_refused_by_name() {
            let (host, root) = (Namespace::with_wan(), unpacked("bullseye"));
            let libraries = format!("{root}/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
            host.stand_in_for("nft", &format!("LD_LIBRARY_PATH={libraries} exec {root}/usr/sbin/nft \"$@\""));
            let bare = host.snapshot();
            for policy in [policy("wan0", "22"), policy_of_every_key("nftables")] {
                let said = host.qosctl_with("apply", &policy).expect_code(3).stderr;
                assert!(said.contains("nft v0.9.8 is too old"), "{said}");
                host.snapshot().assert_same(&bare);
            }
        }
    }

    /// The real nft reads each of these back, and qosctl's parser does not know `@th`.
    const RESPELLING: &str = r#"case "$*" in
  *list*) /usr/sbin/nft "$@" | sed 's/tcp dport 22/meta l4proto 6 @th,16,16 22/; s/tcp dport 80/tcp dport 0x50/
    s/oifname "/oifname == "/; s/priority -140/priority mangle + 10/' ;;
  *) exec /usr/sbin/nft "$@" ;;
esac"#;

    fn policy(interface: &str, ports: &str) -> String {
        let classes =
            ports.split(' ').map(|port| format!("{{name: p{port}, match: [{{proto: tcp, dport: {port}}}]}}, "));
        let classes: String = classes.collect();
        format!(
            "interface: {interface}
firewall: nftables
uplink: {{rate: 10mbit, qdisc: pfifo, classes: [{classes}{{name: other}}]}}
"
        )
    }

    #[test]
    #[ignore]
    fn a_spelling_that_no_release_has_yet_is_no_difference() {
        let host = Namespace::with_wan();
        let bare = host.snapshot();
        let nft = host.stand_in_for("nft", RESPELLING);
        let qosctl = |arguments: &str, input: &str| qosctl_confined(&host, arguments, input);

        qosctl("apply -", &policy("wan0", "22")).success();
        qosctl("apply -", &policy("peer0", "22")).success();
        qosctl("diff -", &policy("wan0", "22")).success();
        let status = qosctl("status", "").success();
        assert!(status.contains("no drift"), "{status}");
        assert!(host.run(&format!("{nft} --numeric list ruleset")).contains("@th,16,16 22"));

        let before = host.snapshot();
        qosctl("apply --confirm 60s -", &policy("wan0", "80")).success();
        qosctl("rollback", "").success();
        host.snapshot().assert_same(&before);

        // A real difference still is one.
        qosctl("diff -", &policy("wan0", "22").replace("tcp", "udp")).expect_code(1);
        qosctl("clear", "").success();
        host.snapshot().assert_same(&bare);
    }
}
