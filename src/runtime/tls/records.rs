//! TLS records after the handshake (RFC 8446 section 5, RFC 5288 and RFC 7905), with ring's ciphers
//! and the keys that rustls derives.
//!
//! rustls's own record layer copies each received byte three times. This one decrypts where the
//! kernel put the record, and encrypts into the buffer that is sent.

use std::io;

use bytes::BytesMut;
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use rustls::kernel::KernelConnection;
use rustls::{AlertDescription, ConnectionTrafficSecrets, ExtractedSecrets, ProtocolVersion};

const HEADER_LEN: usize = 5;
const TAG_LEN: usize = 16;
const PLAIN_LEN_MAX: usize = 1 << 14;
const PAYLOAD_LEN_MAX: usize = PLAIN_LEN_MAX + 2048;
/// For a handshake message that spans records.
const MESSAGE_LEN_MAX: usize = 1 << 17;
/// AES-GCM's limit for one key (RFC 8446 section 5.5).
const RECORDS_PER_KEY_MAX: u64 = if cfg!(test) { 20 } else { 1 << 24 };

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;

type Secrets = (u64, ConnectionTrafficSecrets);

/// A [`KernelConnection`] of either side.
pub(super) trait KeySchedule: Send {
    fn version(&self) -> ProtocolVersion;
    fn next_sending_key(&mut self) -> Result<Secrets, rustls::Error>;
    fn next_receiving_key(&mut self) -> Result<Secrets, rustls::Error>;
}

impl<Data: Send> KeySchedule for KernelConnection<Data> {
    fn version(&self) -> ProtocolVersion {
        self.protocol_version()
    }

    fn next_sending_key(&mut self) -> Result<Secrets, rustls::Error> {
        self.update_tx_secret()
    }

    fn next_receiving_key(&mut self) -> Result<Secrets, rustls::Error> {
        self.update_rx_secret()
    }
}

pub(in crate::runtime) struct RecordLayer {
    schedule: Box<dyn KeySchedule>,
    pub is_tls13: bool,
    sending: Key,
    receiving: Key,
    /// Received, and not yet decrypted.
    pending: Vec<u8>,
    /// The start of a handshake message.
    message: Vec<u8>,
    is_key_update_requested: bool,
    /// The peer has said that it sends no more.
    pub is_closed: bool,
}

/// The state of one direction.
struct Key {
    key: LessSafeKey,
    iv: [u8; aead::NONCE_LEN],
    sequence: u64,
    /// TLS 1.2 with AES-GCM sends the nonce's last bytes in each record.
    explicit_nonce_len: usize,
}

impl Key {
    fn new(secrets: Result<Secrets, rustls::Error>, is_tls13: bool) -> io::Result<Self> {
        let (sequence, secrets) = secrets.map_err(io::Error::other)?;
        let (algorithm, key, iv, explicit_nonce_len) = match secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&aead::AES_128_GCM, key, iv, 8),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&aead::AES_256_GCM, key, iv, 8),
            ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => {
                (&aead::CHACHA20_POLY1305, key, iv, 0)
            }
            _ => return Err(invalid("the cipher is unknown")),
        };
        let key = UnboundKey::new(algorithm, key.as_ref());
        Ok(Self {
            key: LessSafeKey::new(key.map_err(|_| invalid("the key has the wrong length"))?),
            iv: iv.as_ref().try_into().map_err(io::Error::other)?,
            sequence,
            explicit_nonce_len: if is_tls13 { 0 } else { explicit_nonce_len },
        })
    }

    /// The next record's nonce, and TLS 1.2's additional data for it.
    fn advance(&mut self, kind: u8, plain_len: usize) -> ([u8; aead::NONCE_LEN], [u8; 13]) {
        let (mut nonce, mut additional) = (self.iv, [0; 13]);
        additional[..8].copy_from_slice(&self.sequence.to_be_bytes());
        additional[8..].copy_from_slice(&header(kind, plain_len));
        for (byte, of_sequence) in nonce[4..].iter_mut().zip(additional) {
            *byte ^= of_sequence;
        }
        self.sequence += 1;
        (nonce, additional)
    }
}

impl RecordLayer {
    pub(super) fn new(
        secrets: ExtractedSecrets,
        schedule: Box<dyn KeySchedule>,
        received: &[u8],
    ) -> io::Result<Self> {
        let is_tls13 = schedule.version() == ProtocolVersion::TLSv1_3;
        Ok(Self {
            schedule,
            is_tls13,
            sending: Key::new(Ok(secrets.tx), is_tls13)?,
            receiving: Key::new(Ok(secrets.rx), is_tls13)?,
            pending: received.to_vec(),
            message: Vec::new(),
            is_key_update_requested: false,
            is_closed: false,
        })
    }

    /// Appends `plain` to `output` as records.
    pub(in crate::runtime) fn encrypt(
        &mut self,
        plain: &[u8],
        output: &mut Vec<u8>,
    ) -> io::Result<()> {
        output.reserve_exact(plain.len() + (plain.len() / PLAIN_LEN_MAX + 1) * 32);
        for piece in plain.chunks(PLAIN_LEN_MAX) {
            if self.is_key_update_requested || self.sending.sequence >= RECORDS_PER_KEY_MAX {
                if !self.is_tls13 {
                    return Err(io::Error::other(
                        "this TLS 1.2 connection has sent as much as one key may; connect again",
                    ));
                }
                self.seal(HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, 0], output)?;
                self.sending = Key::new(self.schedule.next_sending_key(), true)?;
                self.is_key_update_requested = false;
            }
            self.seal(APPLICATION_DATA, piece, output)?;
        }
        Ok(())
    }

    fn seal(&mut self, kind: u8, plain: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        let (nonce, of_tls12) = self.sending.advance(kind, plain.len());
        let explicit_nonce = &nonce[aead::NONCE_LEN - self.sending.explicit_nonce_len..];
        // TLS 1.3 hides the record's type after its content.
        let (outer_kind, suffix): (_, &[u8]) = match self.is_tls13 {
            true => (APPLICATION_DATA, &[kind]),
            false => (kind, &[]),
        };
        let len = explicit_nonce.len() + plain.len() + suffix.len() + TAG_LEN;
        let header = header(outer_kind, len);
        output.extend_from_slice(&header);
        output.extend_from_slice(explicit_nonce);
        let start = output.len();
        output.extend_from_slice(plain);
        output.extend_from_slice(suffix);
        let additional: &[u8] = if self.is_tls13 { &header } else { &of_tls12 };
        let nonce = Nonce::assume_unique_for_key(nonce);
        let tag = (self.sending.key)
            .seal_in_place_separate_tag(nonce, Aad::from(additional), &mut output[start..])
            .map_err(|_| invalid("a record cannot be encrypted"))?;
        output.extend_from_slice(tag.as_ref());
        Ok(())
    }

    /// Appends the bytes that the last [`RecordLayer::decrypt`] left. Returns whether they hold a
    /// whole record.
    pub(in crate::runtime) fn take_pending(&mut self, buffer: &mut BytesMut) -> io::Result<bool> {
        buffer.extend_from_slice(&self.pending);
        let has_record = complete_len(&self.pending)?.is_some();
        self.pending.clear();
        Ok(has_record)
    }

    /// Replaces the records in `buffer` after `start` with their plain text.
    pub(in crate::runtime) fn decrypt(
        &mut self,
        buffer: &mut BytesMut,
        start: usize,
    ) -> io::Result<()> {
        let mut plain_end = start;
        let outcome = self.open_all(buffer, &mut plain_end);
        buffer.truncate(plain_end);
        outcome
    }

    fn open_all(&mut self, bytes: &mut [u8], plain_end: &mut usize) -> io::Result<()> {
        let mut at = *plain_end;
        while !self.is_closed
            && let Some(len) = complete_len(&bytes[at..])?
        {
            match self.open(&mut bytes[*plain_end..at + len], at - *plain_end)? {
                (APPLICATION_DATA, plain) if self.message.is_empty() => *plain_end += plain.len(),
                (HANDSHAKE, plain) if self.is_tls13 => self.take_handshake(plain)?,
                (ALERT, &[_, 0]) => self.is_closed = true,
                (ALERT, &[_, code]) => {
                    let alert = rustls::Error::AlertReceived(AlertDescription::from(code));
                    return Err(io::Error::other(alert));
                }
                _ => return Err(invalid("a record has an unexpected type")),
            }
            at += len;
        }
        self.pending.extend_from_slice(&bytes[at..]);
        Ok(())
    }

    /// Decrypts the record that fills `bytes` from `at` on, to the start of `bytes`.
    fn open<'a>(&mut self, bytes: &'a mut [u8], at: usize) -> io::Result<(u8, &'a [u8])> {
        let damaged = || invalid("a record cannot be decrypted");
        let header: [u8; HEADER_LEN] = *bytes[at..].first_chunk().ok_or_else(damaged)?;
        let explicit_len = self.receiving.explicit_nonce_len;
        let start = at + HEADER_LEN + explicit_len;
        let plain_len = (bytes.len().checked_sub(start + TAG_LEN)).ok_or_else(damaged)?;
        let (mut nonce, of_tls12) = self.receiving.advance(header[0], plain_len);
        nonce[aead::NONCE_LEN - explicit_len..].copy_from_slice(&bytes[at + HEADER_LEN..start]);
        let additional: &[u8] = if self.is_tls13 { &header } else { &of_tls12 };
        let nonce = Nonce::assume_unique_for_key(nonce);
        let plain = (self.receiving.key)
            .open_within(nonce, Aad::from(additional), bytes, start..)
            .map_err(|_| damaged())?;
        if !self.is_tls13 {
            return Ok((header[0], plain));
        }
        // Zeros after the type are padding.
        let len = (plain.iter().rposition(|&it| it != 0)).ok_or_else(damaged)?;
        Ok((plain[len], &plain[..len]))
    }

    fn take_handshake(&mut self, plain: &[u8]) -> io::Result<()> {
        self.message.extend_from_slice(plain);
        while let [kind, high, middle, low, ref rest @ ..] = self.message[..] {
            let len = u32::from_be_bytes([0, high, middle, low]) as usize;
            match (kind, rest.get(..len)) {
                (_, None) if len <= MESSAGE_LEN_MAX => break,
                // Sessions are never resumed.
                (NEW_SESSION_TICKET, Some(_)) => {}
                // Nothing may follow it under the old key.
                (KEY_UPDATE, Some(&[is_requested @ (0 | 1)])) if rest.len() == 1 => {
                    self.is_key_update_requested |= is_requested == 1;
                    self.receiving = Key::new(self.schedule.next_receiving_key(), true)?;
                }
                _ => return Err(invalid("an unexpected message follows the handshake")),
            }
            self.message.drain(..4 + len);
        }
        Ok(())
    }
}

/// The length of the record that starts `bytes`, if all of it is there.
pub(super) fn complete_len(bytes: &[u8]) -> io::Result<Option<usize>> {
    let &[kind, major, _, high, low, ..] = bytes else {
        return Ok(None);
    };
    let len = usize::from(u16::from_be_bytes([high, low]));
    if !(20..=APPLICATION_DATA).contains(&kind) || major != 3 || len > PAYLOAD_LEN_MAX {
        return Err(invalid("the peer sent something that is not a record"));
    }
    Ok(Some(HEADER_LEN + len).filter(|&len| len <= bytes.len()))
}

fn header(kind: u8, len: usize) -> [u8; HEADER_LEN] {
    [kind, 3, 3, (len >> 8) as u8, len as u8]
}

fn invalid(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("TLS: {problem}"))
}
