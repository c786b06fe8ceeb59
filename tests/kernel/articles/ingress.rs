//! What a router spends on a flood that it drops, at ingress and at egress.

mod long {
    use std::time::Instant;

    use crate::support::*;

    const PACKETS: u32 = 20_000;

    /// The guest's clock counts one instruction a nanosecond, and one CPU does all the work.
    fn instructions_a_packet(site: &Site) -> f64 {
        let (sender, to) = (RawSender::new(&site.far), Family::V4.lan());
        let packet = Packet::udp((Family::V4.far(), 4000), (to, 9)).ip_length(1500).bytes();
        let started = Instant::now();
        (0..PACKETS).for_each(|_| sender.send_bytes(&packet, to));
        started.elapsed().as_nanos() as f64 / f64::from(PACKETS)
    }

    #[test]
    #[ignore]
    fn dropping_at_ingress_spares_the_ip_stack() {
        let site = Site::direct();
        site.far.ip("route add 10.0.0.0/24 via 198.18.0.2");
        let _sink = Sink::start(&site.lan, (Family::V4.lan(), 9));
        site.gateway.tc("qdisc add dev wan0 ingress\nfilter add dev wan0 ingress matchall action drop");
        let sending = instructions_a_packet(&site);
        site.gateway.tc("qdisc delete dev wan0 ingress");

        let [ingress, egress] = [("wan0", "downlink"), ("lan0", "uplink")].map(|(interface, direction)| {
            let policy = example("one-queue").replace("wan0", interface);
            let only_this: Vec<&str> =
                policy.lines().filter(|line| line.starts_with("interface") || line.starts_with("downlink")).collect();
            site.gateway.apply(&only_this.join("\n").replace("downlink", direction));
            let cost = instructions_a_packet(&site) - sending;
            let drops = site.gateway.classes(direction)["default"].counters.drops;
            assert!(drops > u64::from(PACKETS) * 8 / 10, "only {drops} were dropped");
            site.gateway.qosctl("clear").success();
            cost
        });
        println!(
            "\n  instructions a packet: {ingress:.0} at ingress, {egress:.0} at egress, beyond {sending:.0} to send it"
        );
        assert!(ingress < egress);
    }
}
