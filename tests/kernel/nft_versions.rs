//! An nft that lists rules in other words than the compiler's.

mod host {
    use crate::support::*;
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    /// Each respelling is one that the real nft reads back. It records what it is asked to load.
    const RESPELLING_NFT: &str = r#"#!/bin/sh
case "$*" in
  *list*) /usr/sbin/nft "$@" | sed 's/dport 22/dport ssh/; s/oifname "/oifname == "/; s/priority -140/priority mangle + 10/' ;;
  *) tee -a "$0.loaded" | /usr/sbin/nft "$@" ;;
esac
"#;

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
    fn another_spelling_is_no_difference() {
        let host = Namespace::with_wan();
        let nft = host.write("bin/nft", RESPELLING_NFT);
        fs::set_permissions(&nft, Permissions::from_mode(0o755)).unwrap();
        let path = format!("{}:/usr/bin", host.path("bin").display());
        let qosctl = |arguments: &str, input: &str| {
            Outcome::of(host.command(QOSCTL).env("PATH", &path).args(arguments.split(' ')), input)
        };
        let bare = host.snapshot();

        qosctl("apply -", &policy("wan0", "22")).success();
        qosctl("apply -", &policy("peer0", "22")).success();
        qosctl("diff -", &policy("wan0", "22")).success();
        let status = qosctl("status", "").success();
        assert!(!status.contains("has drifted"), "{status}");
        assert!(host.run(&format!("{nft} --numeric list ruleset")).contains("dport ssh"));
        let loaded = fs::read_to_string(format!("{nft}.loaded")).unwrap();
        assert!(loaded.contains("dport 22") && !loaded.contains("dport ssh"), "{loaded}");

        let before = host.snapshot();
        qosctl("apply --confirm 60s -", &policy("wan0", "22 80")).success();
        qosctl("rollback", "").success();
        host.snapshot().assert_same(&before);

        // A real difference still is one.
        qosctl("diff -", &policy("wan0", "22").replace("tcp", "udp")).expect_code(1);
        qosctl("clear", "").success();
        host.snapshot().assert_same(&bare);
    }
}
