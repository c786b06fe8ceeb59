//! The package on a machine that systemd boots, where networkd or NetworkManager gets the link's MTU by DHCP.

use crate::package;
use crate::support::*;

/// The least burst of a class is one packet, so it shows which MTU the policy was compiled for.
const POLICY: &str = "interface: wan0
uplink: {rate: 2mbit, classes: [{name: calls, ceil: 1mbit, match: [{proto: udp, dport: 5060}]}, {name: rest}]}
downlink: {rate: 4mbit, mirror: true}";

const NETWORKD: (&str, &str) = (
    "systemd/network/wan0.network",
    "[Match]\nName=wan0\n[Network]\nDHCP=ipv4\nLinkLocalAddressing=no\n[DHCPv4]\nUseMTU=yes\n",
);
/// It leaves a veth alone unless told otherwise.
const NETWORK_MANAGER: (&str, &str) = (
    "NetworkManager/NetworkManager.conf",
    "[main]\nplugins=keyfile\ndns=none\nhostname-mode=none\n[device]\nmatch-device=interface-name:wan0\nmanaged=1\n",
);

struct Line {
    gateway: Namespace,
    provider: Namespace,
}

impl Line {
    fn plug_in(&self) {
        self.gateway.ip(&format!("link add wan0 type veth peer name modem0 mtu 9000 netns {}", self.provider.name()));
        self.provider.ip("addr add 198.18.0.1/24 dev modem0\nlink set modem0 up");
    }

    fn serve(&self, mtu: u32) -> Background {
        let leases = self.provider.write("leases", "");
        let settings = format!(
            "interface modem0\nstart 198.18.0.2\nend 198.18.0.9\nlease_file {leases}
             option subnet 255.255.255.0\noption mtu {mtu}\n"
        );
        self.provider.spawn(&format!("busybox udhcpd -f -a 100 {}", self.provider.write("udhcpd.conf", &settings)))
    }

    #[track_caller]
    fn assert_shaped_at(&self, mtu: u32, after: &str, boot: &Background) {
        let inside = |line: &str| Outcome::of(boot.inside(&self.gateway).args(line.split(' ')), "");
        let is_shaped = |_| {
            // In short steps, since an idle guest skips ahead while it reads programs from disk.
            (0..100).for_each(|_| sleep(0.01));
            self.gateway.try_run("tc class show dev wan0").stdout.contains(&format!(" burst {}", mtu / 100))
        };
        assert!((0..90).any(is_shaped), "after {after}:\n{}", inside("journalctl --no-pager -n 40").stdout);
        wait_until("nothing differs from the file", || inside("qosctl diff").code == 0);
        let link = self.gateway.run("ip -json addr show wan0");
        let link: serde_json::Value = serde_json::from_str(&link).unwrap();
        assert_eq!(link[0]["mtu"], mtu);

        let own: std::net::IpAddr = link[0]["addr_info"][0]["local"].as_str().unwrap().parse().unwrap();
        let to = (Family::V4.next_hop(), 5060);
        let _sink = Sink::start(&self.provider, to);
        let _load = Flood::start(&self.gateway, &Packet::udp((own, 4000), to).ip_length(mtu as usize), 1.5 * MBIT);
        sleep(1.0);
        let rate = self.provider.record("modem0", || sleep(4.0)).rate(|_| true);
        assert_within(&format!("after {after}, in packets of {mtu} bytes, bit/s"), rate, MBIT, 3.0);
    }
}

fn boot_and_reconnect((path, settings): (&str, &str), units: &str, reconnect: &str) {
    assert!(std::env::var_os("QOSCTL_LAB_KERNEL").is_some(), "this starts udev, so it runs only in the lab");
    let line = Line { gateway: Namespace::new("gw"), provider: Namespace::new("isp") };
    let host = &line.gateway;
    std::fs::rename(package::build(host), host.path("qosctl.deb")).unwrap();
    host.write("etc/qosctl/wan0.yaml", POLICY);
    host.write(&format!("etc/{path}"), settings);
    line.plug_in();
    let server = line.serve(9000);
    let boot = host.spawn(&format!(
        "unshare --pid --cgroup --fork --kill-child {}/tests/kernel/managers/boot {} {} {units}",
        env!("CARGO_MANIFEST_DIR"),
        host.path("").display(),
        unpacked("managers")
    ));
    line.assert_shaped_at(9000, "the boot", &boot);

    drop(server);
    let server = line.serve(6000);
    Outcome::of(boot.inside(host).args(["sh", "-ec", reconnect]), "").success();
    line.assert_shaped_at(6000, "a new lease", &boot);

    drop(server);
    host.ip("link del wan0");
    line.plug_in();
    let _server = line.serve(4000);
    line.assert_shaped_at(4000, "a new device", &boot);
}

mod long {
    use super::*;

    #[test]
    #[ignore]
    fn networkd_with_the_service() {
        // It keeps a lease whose MTU it has set through 5 s without a carrier.
        boot_and_reconnect(NETWORKD, "systemd-networkd qosctl", "networkctl down wan0; sleep 7; networkctl up wan0");
    }

    #[test]
    #[ignore]
    fn network_manager_with_its_hook() {
        boot_and_reconnect(
            NETWORK_MANAGER,
            "NetworkManager",
            "nmcli device disconnect wan0; nmcli device connect wan0",
        );
    }
}
