//! examples/isp/isp.yaml on the tables of `lab/make-subscribers`, with pfifo leaves, on a router.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use crate::applying::{apply, peak_megabytes, time};
use crate::support::{Family, Flood, MBIT, Namespace, Packet, QOSCTL, RawSender, Sink, example, sleep};
use crate::{Goal, medians, row};

const PARENT: usize = 4;
const IPV4: usize = 6;
const RATES: std::ops::Range<usize> = 8..12;

struct Isp {
    lan: Namespace,
    shaper: Namespace,
    far: Namespace,
    /// The header comes first.
    rows: Vec<Vec<String>>,
}

impl Isp {
    fn new(subscribers: usize) -> Self {
        let [lan, shaper, far] = ["lan", "shaper", "far"].map(Namespace::new);
        shaper.sysctl("net/ipv4/ip_forward", "1");
        for (index, (port, host, network)) in (10..).zip([("lan0", &lan, "10.0.0"), ("wan0", &far, "198.18.0")]) {
            shaper.ip(&format!(
                "link add {port} up index {index} numtxqueues 8 type veth peer name host0 netns {}
                 addr add {network}.2/24 dev {port}",
                host.name()
            ));
            host.ip(&format!(
                "link set host0 up\naddr add {network}.1/24 dev host0\nroute add default via {network}.2"
            ));
        }
        lan.run("ping -qc1 -w5 198.18.0.1");
        shaper.ip("route add 100.64.0.0/10 via 10.0.0.1\nroute add default via 198.18.0.1");
        shaper.make_subscribers(subscribers);
        let table = csv::ReaderBuilder::new().has_headers(false).from_path(shaper.path("ShapedDevices.csv")).unwrap();
        let rows = table.into_records().map(|row| row.unwrap().iter().map(String::from).collect()).collect();
        Self { lan, shaper, far, rows }
    }

    fn save(&self) {
        let mut table = csv::Writer::from_path(self.shaper.path("ShapedDevices.csv")).unwrap();
        self.rows.iter().for_each(|row| table.write_record(row).unwrap());
    }

    /// With every rate a thousand times higher, so that no packet waits.
    fn unlimited(subscribers: usize, queues: usize) -> Self {
        let mut isp = Self::new(subscribers);
        isp.rows[1..].iter_mut().flat_map(|row| &mut row[RATES]).for_each(|rate| *rate += "000");
        isp.save();
        let tree = std::fs::read_to_string(isp.shaper.path("network.json")).unwrap();
        isp.shaper.write("network.json", &tree.replace("0,", "0000,"));
        apply(&isp.shaper, &policy("auto", queues).replace("3gbit", "900gbit").replace("10gbit", "900gbit"));
        isp
    }

    fn upload(&self, row: usize, to: IpAddr) -> Packet {
        let own: Ipv4Addr = self.rows[row][IPV4].split(',').next().unwrap().parse().unwrap();
        Packet::udp((own, 4000), (to, 9000 + (row % 1000) as u16))
    }

    /// Nanoseconds a packet. The far host has no such address, and drops them.
    fn forward(&self, rows: impl Iterator<Item = usize>) -> f64 {
        const PACKETS: usize = 300_000;
        let to = Family::V4.unanswering();
        let packets = Vec::from_iter(rows.map(|row| self.upload(row, to).bytes()));
        let (sender, started) = (RawSender::new(&self.lan), Instant::now());
        packets.iter().cycle().take(PACKETS).for_each(|packet| sender.send_bytes(packet, to));
        started.elapsed().as_nanos() as f64 / PACKETS as f64
    }

    fn assert_all_were_shaped(&self) {
        let classes = self.shaper.classes("uplink");
        assert!(classes.values().all(|class| class.counters.drops == 0) && classes["unknown"].counters.packets < 100);
        assert!(classes[&self.rows[1][0]].counters.packets > 0);
    }
}

/// The kernel would otherwise empty the devices in the background, during the next measurement.
impl Drop for Isp {
    fn drop(&mut self) {
        self.shaper.qosctl("clear").success();
        sleep(0.5);
    }
}

fn policy(firewall: &str, queues: usize) -> String {
    let policy = example("isp/isp").replace("uplink:\n", &format!("uplink:\n  qdisc: pfifo\n  queues: {queues}\n"));
    policy.replace("via: lan0", &format!("via: lan0, queues: {queues}")) + "firewall: " + firewall
}

pub fn forwarding() {
    let isps = [20, 20_000].map(|count| Isp::unlimited(count, 1));
    let [few, many] = medians(7, || isps.each_ref().map(|isp| isp.forward(1..isp.rows.len())));
    isps.iter().for_each(Isp::assert_all_were_shaped);
    row("A forwarded packet, spread over 20000 subscribers", many, "over 20", few, "ns", Goal::AtMost(1.5));
    drop(isps);

    // Two towers, and a sender for the subscribers of each.
    let isps = [1, 2].map(|queues| Isp::unlimited(400, queues));
    let together = |isp: &Isp| {
        let of = |tower| (1..isp.rows.len()).filter(move |row| isp.rows[*row][PARENT].starts_with(tower));
        std::thread::scope(|threads| {
            let senders = ["T00", "T01"].map(|tower| threads.spawn(move || isp.forward(of(tower))));
            senders.into_iter().map(|sender| 1e6 / sender.join().unwrap()).sum()
        })
    };
    let [one, two] = medians(7, || isps.each_ref().map(together));
    isps.iter().for_each(Isp::assert_all_were_shaped);
    row("Two senders through two queues", two, "through one root", one, "kpps", Goal::AtLeast(1.5));
    isps[0].shaper.qosctl("clear").success();
    let [bare] = medians(7, || [together(&isps[0])]);
    row("Two senders with no shaper", bare, "through one root", one, "kpps", Goal::None);
}

/// The first apply and each edit, while the edited subscriber's neighbours, old and new, and a stranger upload.
fn edits(firewall: &str) -> [f64; 5] {
    let (mut isp, policy) = (Isp::new(3000), policy(firewall, 1));
    let first = apply(&isp.shaper, &policy);
    let in_sector = |sector| (2..isp.rows.len()).find(|row| isp.rows[*row][PARENT] == sector).unwrap();
    let packets = ["T01-S1", "T02-S2", "T03-S3"].map(|sector| isp.upload(in_sector(sector), Family::V4.next_hop()));
    let sinks = packets.each_ref().map(|packet| Sink::start(&isp.far, packet.destination));
    let floods = packets.each_ref().map(|packet| Flood::start(&isp.lan, packet, 0.5 * MBIT));

    let changes: [fn(&mut Vec<Vec<String>>); 4] = [
        |rows| rows.push("new,,,,T01-S1,,100.63.0.1,2001:db9::/56,25,5,100,20,".split(',').map(String::from).collect()),
        |rows| rows[3001][RATES].iter_mut().for_each(|rate| *rate += "0"),
        |rows| rows[3001][PARENT] = "T02-S2".into(),
        |rows| drop(rows.pop()),
    ];
    let [add, replan, moved, remove] = changes.map(|change| {
        change(&mut isp.rows);
        isp.save();
        apply(&isp.shaper, &policy)
    });
    let sent = floods.map(Flood::stop);
    sleep(0.3);
    assert_eq!(sinks.each_ref().map(Sink::packets), sent, "a bystander lost packets");
    [first, add, replan, moved, remove]
}

pub fn changes() {
    for firewall in ["iptables", "nftables"] {
        let [first, times @ ..] = medians(3, || edits(firewall));
        for (work, time) in ["Adding", "Re-planning", "Moving", "Removing"].into_iter().zip(times) {
            row(&format!("{work} one of 3000, {firewall}"), time, "the first apply", first, "ms", Goal::AtMost(0.25));
        }
    }
    let first = |(count, queues)| apply(&Isp::new(count).shaper, &policy("auto", queues));
    let [small, large] = medians(3, || [(3000, 1), (20_000, 8)].map(first));
    row("First apply, 20000 on 8 queues", large, "3000", small, "ms", Goal::AtMost(8.0));
}

pub fn check() {
    let hosts = [2000, 20_000].map(|count| {
        let host = Namespace::new("check");
        host.make_subscribers(count);
        (host.write("isp.yaml", &example("isp/isp")), host)
    });
    let [small, large] =
        medians(11, || hosts.each_ref().map(|(path, host)| time(host, &[format!("{QOSCTL} check {path}")])));
    row("`check`, 20000 subscribers", large, "2000", small, "ms", Goal::AtMost(12.0));
    row(
        "`check`, 20000 subscribers, peak memory",
        peak_megabytes(&hosts[1].0),
        "the limit",
        200.0,
        "MB",
        Goal::AtMost(1.0),
    );
}
