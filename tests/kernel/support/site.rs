//! A LAN behind a NAT gateway, and a far host beyond the gateway's `wan0`.

use super::namespace::unique_prefix;
use super::{Namespace, Outcome, Recording, seconds, sleep, wait_until};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

/// The addresses of a site. Only IPv4 is masqueraded.
impl Family {
    pub fn lan(self) -> IpAddr {
        self.address("10.0.0.2", "fd00:a::2")
    }

    /// A second address of the LAN host.
    pub fn guest(self) -> IpAddr {
        self.address("10.0.0.3", "fd00:a::3")
    }

    /// The gateway's address on `wan0`.
    pub fn wan(self) -> IpAddr {
        self.address("198.18.0.2", "fd00:b::2")
    }

    /// The other end of `wan0`: the modem or, in a site without one, the far host.
    pub fn next_hop(self) -> IpAddr {
        self.address("198.18.0.1", "fd00:b::1")
    }

    pub fn far(self) -> IpAddr {
        self.address("198.18.2.2", "fd00:d::2")
    }

    /// Packets to it reach a direct site's far host, which ignores them.
    pub fn unanswering(self) -> IpAddr {
        self.address("198.18.2.9", "fd00:d::9")
    }

    pub fn address(self, v4: &str, v6: &str) -> IpAddr {
        self.pick(v4, v6).parse().unwrap()
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }
}

/// The gateway has `lan0` and `wan0`; the LAN host and the far host each have `host0`.
pub struct Site {
    pub lan: Namespace,
    pub gateway: Namespace,
    pub far: Namespace,
    /// The modem and the delaying path, where the site has them.
    pub between: Vec<Namespace>,
}

impl Site {
    /// Three namespaces with no bottleneck and no delay. Any kernel can build it.
    pub fn direct() -> Self {
        let [lan, gateway, far] = ["lan", "gw", "far"].map(Namespace::new);
        gateway.sysctl("net/ipv4/ip_forward", "1");
        gateway.sysctl("net/ipv6/conf/all/forwarding", "1");
        // One segment a packet makes the end hosts send wire-sized packets.
        gateway.ip(&format!(
            "link add lan0 index 10 type veth peer name host0 address 02:00:00:00:0c:01 netns {} gso_max_segs 1
             link add wan0 index 11 type veth peer name host0 netns {} gso_max_segs 1
             addr add 10.0.0.1/24 dev lan0
             addr add fd00:a::1/64 dev lan0 nodad
             addr add 198.18.0.2/24 dev wan0
             addr add fd00:b::2/64 dev wan0 nodad
             link set lan0 up
             link set wan0 up
             route add default via 198.18.0.1
             route add default via fd00:b::1",
            lan.name(),
            far.name()
        ));
        lan.ip("addr add 10.0.0.2/24 dev host0
                addr add 10.0.0.3/24 dev host0
                addr add fd00:a::2/64 dev host0 nodad
                addr add fd00:a::3/64 dev host0 nodad
                link set host0 up
                route add default via 10.0.0.1
                route add default via fd00:a::1 src fd00:a::2");
        far.ip("addr add 198.18.0.1/24 dev host0
                addr add 198.18.2.2/32 dev host0
                addr add fd00:b::1/64 dev host0 nodad
                addr add fd00:d::2/128 dev host0 nodad
                link set host0 up
                route add blackhole fd00:d::9
                route add fd00:a::/64 via fd00:b::2");
        gateway.run("iptables -t nat -A POSTROUTING -o wan0 -j MASQUERADE");
        Self::once_connected(lan, gateway, far, Vec::new())
    }

    /// The site of `lab/gateway`, with a modem of these rates and a round trip. It needs netem.
    pub fn with_modem(up: &str, down: &str, round_trip_ms: u32) -> Self {
        let prefix = unique_prefix();
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/lab/gateway"));
        script.args([up, down, &round_trip_ms.to_string(), &prefix]);
        let outcome = Outcome::of(&mut script, "");
        let [lan, gateway, modem, path, far] =
            ["lan", "gw", "modem", "path", "net"].map(|role| Namespace::adopt(format!("{prefix}{role}")));
        outcome.success();
        Self::once_connected(lan, gateway, far, vec![modem, path])
    }

    fn once_connected(lan: Namespace, gateway: Namespace, far: Namespace, between: Vec<Namespace>) -> Self {
        let site = Self { lan, gateway, far, between };
        for family in FAMILIES {
            site.wait_for_round_trip(family);
        }
        site
    }

    /// Also resolves the neighbours on the way, so that a test's first packet does not wait.
    fn wait_for_round_trip(&self, family: Family) {
        let client = self.lan.udp_socket((family.lan(), 0));
        let server = self.far.udp_socket((family.far(), 0));
        let delivers = |from: &UdpSocket, to: SocketAddr, receiver: &UdpSocket| {
            let mut sender = None;
            receiver.set_read_timeout(Some(seconds(0.5))).unwrap();
            wait_until("the site carries a packet", || {
                let _ = from.send_to(b"?", to);
                sender = receiver.recv_from(&mut [0]).ok();
                sender.is_some()
            });
            sender.unwrap().1
        };
        let outside = delivers(&client, server.local_addr().unwrap(), &server);
        delivers(&server, outside, &client);
    }

    /// Stops ARP and neighbour discovery on `wan0`, for tests that count packets exactly.
    pub fn silence_neighbours(&self) {
        let peer = self.between.first().map(|modem| (modem, "down0"));
        for (host, device) in [(&self.gateway, "wan0"), peer.unwrap_or((&self.far, "host0"))] {
            for family in ["ipv4", "ipv6"] {
                let delay = format!("net/{family}/neigh/{device}/delay_first_probe_time");
                host.sysctl(&delay, "3600");
            }
            // Entries that exist already have a probe scheduled.
            host.run(&format!("ip neigh flush dev {device}"));
        }
        for family in FAMILIES {
            self.wait_for_round_trip(family);
        }
        // Multicast reports from link-up may still be on their way.
        sleep(0.1);
    }

    /// What reaches the far host in the next `duration` seconds.
    pub fn record_uplink(&self, duration: f64) -> Recording {
        self.far.record("host0", || sleep(duration))
    }

    /// What reaches the LAN host in the next `duration` seconds.
    pub fn record_downlink(&self, duration: f64) -> Recording {
        self.lan.record("host0", || sleep(duration))
    }
}
