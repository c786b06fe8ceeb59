use super::*;

const DOWNLINK: &str = "interface: wan0\ndownlink: {rate: 100mbit, qdisc: pfifo}\n";

#[test]
#[ignore]
fn ingress_filters_that_pass_packets_on_are_no_finding() {
    let host = Namespace::with_wan();
    host.tc("qdisc add dev wan0 clsact
         filter add dev wan0 ingress pref 1 matchall action mirred egress mirror dev lo continue
         filter add dev wan0 ingress pref 2 protocol ip flower ip_proto icmp action drop
         filter add dev wan0 ingress pref 3 matchall action police rate 1gbit burst 1m conform-exceed drop/continue
         filter add dev wan0 ingress pref 4 matchall action mirred egress mirror dev lo");
    doctor_for(&host, DOWNLINK).blames("ingress-filter", &["matchall filter at pref 4"]);
}

mod host {
    use super::*;

    #[test]
    #[ignore]
    fn an_ingress_filter_that_takes_packets_first() {
        let host = Namespace::with_wan();
        host.apply(DOWNLINK);
        doctor(&host).is_healthy();
        host.ip("link add ifb7 up type ifb");
        host.tc("filter add dev wan0 ingress pref 10 u32 match u32 0 0 action mirred egress redirect dev ifb7");
        doctor(&host).blames("ingress-filter", &["u32 filter at pref 10, to `ifb7`"]);
        host.tc("filter del dev wan0 ingress pref 10");
        doctor(&host).is_healthy();
    }

    #[test]
    #[ignore]
    fn a_firewall_reload_leaves_packets_unclassified() {
        let host = Namespace::with_wan();
        host.apply(PLAIN);
        host.run("iptables -t mangle -F POSTROUTING");
        assert_says(&doctor(&host).finds(&["drift", "unclassified"]), "iptables rules");
        host.apply(PLAIN);
        doctor(&host).is_healthy();
    }

    #[test]
    #[ignore]
    fn packets_that_pass_every_class() {
        let site = Site::direct();
        site.gateway.apply("interface: wan0\nuplink: {rate: 100mbit, qdisc: pfifo}");
        let root = site.gateway.status()[0].classid.split(':').next().unwrap().to_owned();
        let socket = site.gateway.udp_socket((Family::V4.wan(), 0));
        set_option(&socket, libc::SOL_SOCKET, libc::SO_PRIORITY, i32::from_str_radix(&root, 16).unwrap() << 16);
        for _ in 0..20 {
            socket.send_to(b"?", (Family::V4.unanswering(), 9)).unwrap();
        }
        let said = doctor(&site.gateway).finds(&["unclassified"]);
        assert_says(&said, "20 packets left the uplink in no class");
        assert_says(&said, &format!("priority to {root}:0"));
    }
}
