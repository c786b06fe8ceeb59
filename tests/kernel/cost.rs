//! The instructions that shaping adds to a forwarded packet, beside FireQOS. `scripts/bench instructions` runs it.

mod long {
    use std::net::{IpAddr, Ipv4Addr};
    use std::time::Instant;

    use crate::support::*;

    const PACKETS: u16 = 3000;
    /// Among the classes' ports, and none of them.
    const PORT: u16 = 1003;
    const FIREWALLS: [&str; 2] = ["iptables", "nftables"];

    /// For a packet of one stream, and for a connection's first. The guest's clock counts one
    /// instruction a nanosecond, and one CPU does all the work. Each is the least of three rounds.
    fn instructions(site: &Site, source: IpAddr) -> [f64; 2] {
        let (sender, to) = (RawSender::new(&site.lan), Family::V4.unanswering());
        [0, 1].map(|step| {
            let packet = |number| Packet::udp((source, 10_000 + number * step), (to, PORT)).ip_length(1000).bytes();
            let packets = Vec::from_iter((0..PACKETS).map(packet));
            let round = |_| {
                site.gateway.run("conntrack -F");
                let started = Instant::now();
                packets.iter().for_each(|bytes| sender.send_bytes(bytes, to));
                started.elapsed().as_nanos() as f64 / f64::from(PACKETS)
            };
            (0..3).map(round).fold(f64::MAX, f64::min)
        })
    }

    /// Above the same path with no shaper, which `set_up` then gives it.
    fn added(source: IpAddr, set_up: impl FnOnce(&Namespace)) -> [f64; 2] {
        let site = Site::direct();
        site.silence_neighbours();
        site.gateway.ip("route add 100.64.0.0/10 dev lan0");
        let bare = instructions(&site, source);
        set_up(&site.gateway);
        let shaped = instructions(&site, source);
        let listing = site.gateway.run("tc -s qdisc show dev wan0 root");
        let sent: u16 = listing.split(" pkt").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
        assert!(sent >= 6 * PACKETS, "{listing}");
        [shaped[0] - bare[0], shaped[1] - bare[1]]
    }

    fn policy(firewall: &str, is_mirrored: bool, queue: &str, classes: &str) -> String {
        let downlink = if is_mirrored { "downlink: {rate: 10gbit, mirror: true}" } else { "" };
        format!(
            "interface: wan0\nfirewall: {firewall}\nmark_mask: 0xffff0000\n{downlink}
uplink: {{rate: 10gbit, qdisc: {queue}, classes: [{classes}{{name: other}}]}}"
        )
    }

    fn row(work: &str, [stream, first]: [f64; 2], beside: f64, goal: f64) {
        let (ratio, missed) = (stream / beside, if stream > goal * beside { ": **missed**" } else { "" });
        println!("| {work} | {stream:.0} | {first:.0} | {beside:.0} | {ratio:.2}× | at most {goal}×{missed} |");
    }

    fn ports(classes: u16) -> impl Iterator<Item = u16> {
        (1..=classes).map(|number| 1000 + 2 * number)
    }

    #[test]
    #[ignore]
    fn by_port() {
        let fireqos = |classes| {
            let class =
                |port| format!("class p{port} rate 1mbit prio 4\nmatch udp dport {port}\nmatch tcp dport {port}\n");
            let config = String::from(
                "FIREQOS_DEFAULT_QDISC=fq_codel\ninterface wan0 world output rate 10000mbit minrate 1mbit\n",
            ) + &String::from_iter(ports(classes).map(class));
            added(Family::V4.lan(), |host| {
                drop(host.run(&format!("fireqos {} start", host.write("qos.conf", &config))))
            })[0]
        };
        let [at_3, at_30] = [3, 30].map(fireqos);
        println!();
        for (count, beside, goal) in [(3, at_3, 1.25), (30, at_30, 0.5), (300, at_30, 0.6)] {
            let class = |port| {
                format!("{{name: p{port}, match: [{{proto: udp, dport: {port}}}, {{proto: tcp, dport: {port}}}]}}, ")
            };
            let classes = String::from_iter(ports(count).map(class));
            for (firewall, is_mirrored) in
                FIREWALLS.into_iter().flat_map(|firewall| [(firewall, false), (firewall, true)])
            {
                let cost = added(Family::V4.lan(), |host| {
                    drop(host.apply(&policy(firewall, is_mirrored, "fq_codel", &classes)))
                });
                row(
                    &format!("{count} classes, {firewall}{}", if is_mirrored { ", mirror" } else { "" }),
                    cost,
                    beside,
                    goal,
                );
            }
        }
    }

    #[test]
    #[ignore]
    fn by_subscriber() {
        let address = |number: u32| Ipv4Addr::from(0x6440_0001 + number);
        let class = |number| {
            let keys = format!("src: {}, from: lan0", address(number));
            let children =
                format!("{{name: v{number}, match: [{{{keys}, dscp: ef}}]}}, {{name: d{number}, match: [{{{keys}}}]}}");
            format!("{{name: s{number}, classes: [{children}]}}, ")
        };
        println!();
        for firewall in FIREWALLS {
            let [few, many] = [3, 3000].map(|count| {
                let policy = policy(firewall, false, "pfifo", &String::from_iter((0..count).map(class)));
                added(address(count / 2).into(), |host| drop(host.apply(&policy)))
            });
            row(&format!("3,000 subscribers, {firewall}"), many, few[0], 1.5);
        }
    }
}
