//! `explain`, `simulate` and `expect`, held to real kernels.

mod explain;
mod flows;
mod neighbours;
mod simulate;

use crate::support::*;

/// Both ends of every link have this address, so that no neighbour traffic strays into a count.
const QUIET_LINK: &str = "address 02:00:00:00:00:01 arp off multicast off";

/// Joins `device` of the gateway to a new host that answers nothing.
fn silent_host(gateway: &Namespace, device: &str) -> Namespace {
    let host = Namespace::new(device);
    gateway.ip(&format!(
        "link add {device} {QUIET_LINK} type veth peer name host0 netns {} {QUIET_LINK}
         link set {device} up",
        host.name()
    ));
    host.ip("link set host0 up
             addr add 192.0.2.1/32 dev host0
             addr add fd99::1/128 dev host0 nodad
             route add default dev host0
             route add ::/0 dev host0");
    host
}

mod host {
    use super::*;

    const POLICY: &str = "interface: wan0
uplink:
  rate: 10mbit
  qdisc: pfifo
  classes:
    - {name: ssh, match: [{proto: tcp, dport: 22}]}
    - {name: rest}
expect:
  - {packet: {proto: tcp, dport: 2222}, class: ssh}
";

    #[test]
    #[ignore]
    fn a_failed_expectation_blocks_apply_and_hook() {
        let host = Namespace::with_wan();
        let before = host.snapshot();
        let refusal = host.qosctl_with("apply", POLICY).expect_code(1);
        assert!(refusal.stderr.contains("policy.yaml:9:"), "{}", refusal.stderr);
        host.write("config/wan0.yaml", POLICY);
        assert!(host.qosctl("hook wan0").expect_code(1).stderr.contains("Q051"));
        assert_eq!(host.snapshot(), before);
        host.apply(&POLICY.replace("2222", "22"));
        assert_ne!(host.snapshot(), before);
    }
}
