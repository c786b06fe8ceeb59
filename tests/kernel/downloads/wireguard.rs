//! Beside wg-quick, which routes by the whole mark and copies whole marks to and from connections.

use super::deliver;
use crate::support::*;

/// A new public key and its private key.
fn key_pair(host: &Namespace) -> [String; 2] {
    let private = host.run("wg genkey");
    [host.feed("wg pubkey", &private), private].map(|key| key.trim().to_owned())
}

fn policy(firewall: &str) -> String {
    format!(
        "interface: wan0
firewall: {firewall}
uplink: {{rate: 5mbit, classes: [{{name: vpn, match: [{{proto: udp, dport: 51820}}]}}, {{name: other}}]}}
downlink: {{rate: 10mbit, mirror: true}}"
    )
}

/// A site whose gateway can send all of IPv4 through a tunnel to the far host.
struct Tunnel {
    site: Site,
    /// wg-quick uses nft if it finds it on this path, and iptables otherwise.
    path: String,
}

impl Tunnel {
    fn new(programs: &str) -> Self {
        let site = Site::direct();
        let (gateway, far) = (&site.gateway, &site.far);
        let [[gateway_public, gateway_key], [far_public, far_key]] = [gateway, far].map(key_pair);
        far.sh(&format!(
            "ip link add wg0 up type wireguard
             wg set wg0 listen-port 51820 private-key {} peer {gateway_public} allowed-ips 10.9.0.2/32
             ip addr add 10.9.0.1/16 dev wg0",
            far.write("key", &far_key)
        ));
        gateway.write(
            "wg0.conf",
            &format!(
                "[Interface]\nPrivateKey = {gateway_key}\nAddress = 10.9.0.2/32\nMTU = 1420\n\
                 [Peer]\nPublicKey = {far_public}\nEndpoint = 198.18.2.2:51820\nAllowedIPs = 0.0.0.0/0\n"
            ),
        );
        let directory = gateway.path("programs");
        std::fs::create_dir(&directory).unwrap();
        for program in programs.split(' ').chain(["sysctl"]) {
            std::os::unix::fs::symlink(format!("/usr/sbin/{program}"), directory.join(program)).unwrap();
        }
        gateway.sysctl("net/ipv4/conf/all/rp_filter", "1");
        site.silence_neighbours();
        Self { path: format!("{}:/usr/bin:/bin", directory.display()), site }
    }

    fn wg_quick(&self, verb: &str) -> String {
        let mut command = self.site.gateway.command("/usr/bin/wg-quick");
        command.env("PATH", &self.path).arg(verb).arg(self.site.gateway.path("wg0.conf"));
        Outcome::of(&mut command, "").expect_code(0).stderr
    }

    fn assert_works(&self, scene: &str) {
        let near = self.site.gateway.udp_socket(([10, 9, 0, 2], 7));
        let far = self.site.far.udp_socket(([10, 9, 0, 1], 7));
        let out = || _ = deliver(&near, far.local_addr().unwrap(), &far);
        let back = || _ = deliver(&far, near.local_addr().unwrap(), &near);
        out();
        back();
        let [mut uplink, mut downlink] = ["uplink", "downlink"].map(|direction| self.site.gateway.meter(direction));
        let classes = [uplink.class_of(out), downlink.class_of(back), downlink.class_of(back), uplink.class_of(out)];
        assert_eq!(classes, ["vpn"; 4], "{scene}");
    }
}

/// Hooks of equal priority run in the reverse order of their making, so each order is its own case.
fn assert_both_orders_work(programs: &str, firewall: &str) {
    let tunnel = Tunnel::new(programs);
    let gateway = &tunnel.site.gateway;
    gateway.apply(&policy(firewall));
    let log = tunnel.wg_quick("up");
    assert!(log.contains(&format!("[#] {}", programs.split(' ').next().unwrap())), "{log}");
    tunnel.assert_works("wg-quick second");

    // Its own namespace: iptables' hooks outlive the rules that made them.
    let tunnel = Tunnel::new(programs);
    tunnel.wg_quick("up");
    tunnel.site.gateway.apply(&policy(firewall));
    tunnel.assert_works("wg-quick first");
}

const WITH_IPTABLES: &str = "iptables-restore iptables-save iptables";

/// What a Debian machine with both programs does.
#[test]
#[ignore]
fn iptables_beside_wg_quick_on_nft() {
    assert_both_orders_work("nft", "iptables");
}

mod long {
    use super::*;

    #[test]
    #[ignore]
    fn iptables_beside_wg_quick_on_iptables() {
        assert_both_orders_work(WITH_IPTABLES, "iptables");
    }

    #[test]
    #[ignore]
    fn nftables_beside_wg_quick_on_nft() {
        assert_both_orders_work("nft", "nftables");
    }

    #[test]
    #[ignore]
    fn nftables_beside_wg_quick_on_iptables() {
        assert_both_orders_work(WITH_IPTABLES, "nftables");
    }
}
