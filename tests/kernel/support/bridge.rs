//! A shaper between subscribers and the internet, with no address of its own.

use super::{Family, Namespace, wait_until};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The shaper has `lan0` and `wan0` in a bridge; each host has `host0`.
pub struct Bridge {
    pub lan: Namespace,
    pub shaper: Namespace,
    pub far: Namespace,
}

impl Bridge {
    /// The LAN host has the first nine subscribers' addresses, and each port that many transmit queues.
    pub fn new(queues: u32) -> Self {
        let [lan, shaper, far] = ["lan", "shaper", "far"].map(Namespace::new);
        shaper.ip("link add br0 type bridge mcast_snooping 0\nlink set br0 addrgenmode none\nlink set br0 up");
        for (index, (port, host)) in (10..).zip([("lan0", &lan), ("wan0", &far)]) {
            shaper.ip(&format!(
                "link add {port} index {index} numtxqueues {queues} master br0 type veth \
                    peer name host0 netns {} numrxqueues {queues} gso_max_segs 1
                 link set {port} addrgenmode none
                 link set {port} up",
                host.name()
            ));
        }
        let addresses = |v4, v6| format!("addr add {v4}/8 dev host0\naddr add {v6}/32 dev host0 nodad\n");
        let of = |number| addresses(Self::subscriber(number, Family::V4), Self::subscriber(number, Family::V6));
        lan.ip(&(String::from_iter((1..10).map(of)) + "link set host0 up"));
        far.ip(&(addresses(Self::server(Family::V4), Self::server(Family::V6)) + "link set host0 up"));
        for server in [Family::V4, Family::V6].map(Self::server) {
            wait_until("the bridge forwards", || lan.try_run(&format!("ping -qc1 -W1 {server}")).code == 0);
        }
        Self { lan, shaper, far }
    }

    /// As in examples/isp.
    pub fn subscriber(number: u8, family: Family) -> IpAddr {
        let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, u16::from(number) << 8, 0, 0, 0, 1);
        family.pick(Ipv4Addr::new(100, 64, 0, number).into(), v6.into())
    }

    pub fn server(family: Family) -> IpAddr {
        family.address("100.0.0.1", "2001:db8:ffff::1")
    }
}
