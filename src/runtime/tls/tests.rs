//! The peer is rustls with its own record layer.

use std::io::{Read, Write};

use bytes::BytesMut;
use cdc::url::ServerUrl;
use rustls::{ClientConnection, Connection, ServerConnection, SupportedCipherSuite};

use super::*;

/// Our end, and a peer that has only `suite`.
fn connect(suite: SupportedCipherSuite, is_client: bool) -> Option<(RecordLayer, Connection)> {
    let (chain, key) = self_signed().unwrap();
    let acceptor = Acceptor::from_pem(chain.as_bytes(), key.as_bytes()).unwrap();
    // The certificate's key is not RSA.
    if format!("{suite:?}").contains("RSA") {
        return None;
    }
    let url: ServerUrl = "mysql://user@localhost".parse().unwrap();
    let provider = Arc::new(rustls::crypto::CryptoProvider {
        cipher_suites: vec![suite],
        ..provider()
    });
    let (mut ours, mut peer): (Handshake, Connection) = if is_client {
        let config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[suite.version()])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::clone(&acceptor.0.cert_resolver));
        let peer = ServerConnection::new(config.into()).unwrap();
        (client_handshake(&url).unwrap(), peer.into())
    } else {
        let mut roots = rustls::RootCertStore::empty();
        (roots.add(CertificateDer::from_pem_slice(chain.as_bytes()).unwrap())).unwrap();
        let config = rustls::ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[suite.version()])
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let peer = ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
        (acceptor.handshake().unwrap(), peer.into())
    };
    peer.set_buffer_limit(None);
    let mut input = BytesMut::new();
    loop {
        input.extend_from_slice(&sent_by(&mut peer));
        let mut output = Vec::new();
        let is_done = ours.advance(&mut input, &mut output).unwrap();
        assert!(received_by(&mut peer, &output).is_empty());
        if is_done {
            return Some((ours.finish(&input).unwrap(), peer));
        }
    }
}

fn sent_by(peer: &mut Connection) -> Vec<u8> {
    let mut wire = Vec::new();
    while peer.wants_write() {
        peer.write_tls(&mut wire).unwrap();
    }
    wire
}

fn received_by(peer: &mut Connection, mut wire: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while !wire.is_empty() {
        peer.read_tls(&mut wire).unwrap();
        peer.process_new_packets().unwrap();
        _ = peer.reader().read_to_end(&mut plain);
    }
    plain
}

fn decrypt(ours: &mut RecordLayer, wire: &[u8], plain: &mut BytesMut) -> io::Result<()> {
    let start = plain.len();
    ours.take_pending(plain)?;
    plain.extend_from_slice(wire);
    ours.decrypt(plain, start)
}

fn connections() -> impl Iterator<Item = (RecordLayer, Connection)> {
    let suites = provider().cipher_suites.into_iter();
    suites
        .flat_map(|suite| [true, false].map(|it| connect(suite, it)))
        .flatten()
}

#[test]
fn each_cipher_suite_carries_bytes_both_ways_across_key_updates() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut count = 0;
    for (mut ours, mut peer) in connections() {
        for round in 0..if ours.is_tls13 { 40 } else { 6 } {
            let mut text = vec![0; random.usize(1..40_000)];
            random.fill(&mut text[..]);
            if ours.is_tls13 && round % 17 == 3 {
                peer.refresh_traffic_keys().unwrap();
            }
            peer.writer().write_all(&text).unwrap();
            let mut plain = BytesMut::new();
            for piece in sent_by(&mut peer).chunks(random.usize(1..30_000)) {
                decrypt(&mut ours, piece, &mut plain).unwrap();
            }
            assert!(plain == text);

            let mut wire = Vec::new();
            ours.encrypt(&text, &mut wire).unwrap();
            assert!(received_by(&mut peer, &wire) == text);
        }
        peer.send_close_notify();
        decrypt(&mut ours, &sent_by(&mut peer), &mut BytesMut::new()).unwrap();
        assert!(ours.is_closed);
        count += 1;
    }
    assert_eq!(count, 12);
}

#[test]
fn a_changed_or_repeated_record_is_an_error() {
    let mut random = fastrand::Rng::with_seed(2);
    for round in 0..8 {
        for (mut ours, mut peer) in connections() {
            let mut plain = BytesMut::new();
            decrypt(&mut ours, &sent_by(&mut peer), &mut plain).unwrap();
            peer.writer().write_all(b"some rows").unwrap();
            let mut wire = sent_by(&mut peer);
            if round == 0 {
                decrypt(&mut ours, &wire, &mut BytesMut::new()).unwrap();
            } else {
                let at = random.usize(5..wire.len());
                wire[at] ^= random.u8(1..);
            }
            assert!(decrypt(&mut ours, &wire, &mut plain).is_err() && plain.is_empty());
        }
    }
}

#[test]
fn a_tls12_key_is_not_used_beyond_its_limit() {
    let (mut ours, _) = connections().find(|it| !it.0.is_tls13).unwrap();
    assert!(ours.encrypt(&[0; 400_000], &mut Vec::new()).is_err());
}
