//! Compares the text of values with other implementations.

use binlog::charset::Charset;
use binlog::value::temporal::TemporalEncoding;
use binlog::value::{json as binary, json_diff};
use mysql_common::binlog::decimal::Decimal as Reference;

use super::json::{JsonStyle, put_document};
use super::*;
use crate::limits;

fn written(put: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut out = Vec::new();
    put(&mut out);
    String::from_utf8(out).unwrap()
}

#[test]
fn integers_print_as_the_standard_library_does() {
    let mut random = fastrand::Rng::with_seed(1);
    let edges = (0..20).flat_map(|power| [10u64.pow(power) - 1, 10u64.pow(power)]);
    let others: Vec<_> = (0..20_000)
        .map(|_| random.u64(..) >> random.u32(0..64))
        .collect();
    for number in edges.chain(others) {
        assert_eq!(written(|out| put_u64(out, number)), number.to_string());
        assert_eq!(
            written(|out| put_i64(out, number as i64)),
            (number as i64).to_string()
        );
        let small = (number % 1_000_000_000) as u32;
        assert_eq!(
            written(|out| put_padded(out, small, 9)),
            format!("{small:09}")
        );
    }
}

#[test]
fn decimals_read_back_from_another_encoder() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..3000 {
        let (whole_len, scale) = (random.u8(1..=35), random.u8(0..=30));
        let mut digits = |len| {
            (0..len)
                .map(|_| random.choice(['0', '1', '9', '5']).unwrap())
                .collect::<String>()
        };
        let (whole, fraction) = (format!("7{}", digits(whole_len - 1)), digits(scale));
        let sign = if random.bool() { "-" } else { "" };
        let text = format!("{sign}{whole}.{fraction}");
        let text = text.trim_end_matches('.');
        let mut bytes = Vec::new();
        text.parse::<Reference>()
            .unwrap()
            .write_bin(&mut bytes)
            .unwrap();
        assert_eq!(
            Decimal::stored_len(whole_len + scale, scale),
            Ok(bytes.len() as u8)
        );
        let decimal = Decimal::decode(&bytes, whole_len + scale, scale).unwrap();
        assert_eq!(written(|out| put_decimal(out, &decimal)), text);
        let unscaled: num_bigint::BigInt = text.replace('.', "").parse().unwrap();
        assert_eq!(
            decimal.unscaled(&mut [0; 40]),
            unscaled.to_signed_bytes_be()
        );
    }
}

#[test]
fn short_decimals_agree_with_long_ones_on_any_bytes() {
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(8), 0);
    for _ in 0..100_000 {
        let precision = random.u8(1..=20);
        let scale = random.u8(0..=precision.min(10));
        let flip = random.choice([0, 0xff]).unwrap();
        let mut bytes: Vec<_> = (0..Decimal::stored_len(precision, scale).unwrap())
            .map(|_| (random.u32(..256) >> random.choice([0, 3, 5, 8]).unwrap()) as u8 ^ flip)
            .collect();
        bytes[0] ^= 0x80;
        let long = Decimal::decode(&bytes, precision, scale);
        let Some(short) = ShortDecimal::decode(&bytes, precision, scale) else {
            assert!(long.is_err() || bytes.len() > 8 || scale > 9);
            continue;
        };
        let long = long.unwrap();
        assert_eq!(
            written(|out| out.writing(|out| put_short_decimal(out, short, scale))),
            written(|out| put_decimal(out, &long))
        );
        assert_eq!(
            short.unscaled(scale, &mut [0; 8]),
            long.unscaled(&mut [0; 40])
        );
        accepted += 1;
    }
    assert!(accepted > 10_000);
}

#[test]
fn one_odd_byte_is_found_anywhere_in_text_of_any_length() {
    for (len, odd) in
        (1..70).flat_map(|len| [0, 0x1f, b'"', b'\\', 0x80, 0xff].map(|odd| (len, odd)))
    {
        for at in 0..len {
            let mut bytes: Vec<_> = (b'a'..=b'z').cycle().take(len).collect();
            bytes[at] = odd;
            let expected = serde_json::to_string(&String::from_utf8_lossy(&bytes)).unwrap();
            let text = written(|out| escape::CANAL.put(out, &bytes));
            assert_eq!(format!("\"{text}\""), expected);
        }
    }
}

#[test]
fn any_bytes_make_a_time_without_a_panic() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..20_000 {
        let digits = random.u8(0..=6);
        let clock = random
            .choice([
                TemporalEncoding::Old,
                TemporalEncoding::Current(digits),
                TemporalEncoding::MariaDb53(digits),
            ])
            .unwrap();
        let bytes = random.u64(..).to_le_bytes();
        let time = written(|out| put_time(out, clock.time(&bytes[..clock.time_len().into()])));
        assert_eq!(
            time.split('.').nth(1).map_or(0, str::len),
            usize::from(clock.digits())
        );
        let (date, time) = clock.datetime(&bytes[..clock.datetime_len().into()]);
        assert!(date.epoch_day().is_none() || (1..=12).contains(&date.month));
        assert!(written(|out| put_datetime(out, (date, time), b' ')).len() >= 19);
        let instant = clock.timestamp(&bytes[..clock.timestamp_len().into()]);
        assert!(instant.in_zone(&jiff::tz::TimeZone::UTC).0.year <= 2106);
    }
}

#[test]
fn floats_read_back_as_the_same_number() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..3000 {
        let bits = random.u64(..) << random.choice([0, 0, 52]).unwrap();
        let (double, single) = (f64::from_bits(bits), f32::from_bits((bits >> 32) as u32));
        if double.is_finite() && single.is_finite() {
            assert_eq!(
                written(|out| float::put_f64(out, double)).parse(),
                Ok(double)
            );
            assert_eq!(
                written(|out| float::put_f32(out, single)).parse(),
                Ok(single)
            );
        }
    }
}

#[test]
fn floats_have_the_digits_of_java_17() {
    for text in [
        "0.001",
        "9.99E-4",
        "9999999.0",
        "1.0E7",
        "-0.0",
        "4.9E-324",
        "1.9999999999999998E23",
        "9.999999999999999E22",
    ] {
        assert_eq!(
            written(|out| float::put_f64(out, text.parse().unwrap())),
            text
        );
    }
    for text in [
        "1.1",
        "1.6777216E7",
        "2.14748365E9",
        "1.17549435E-38",
        "1.4E-45",
        "3.4028235E38",
    ] {
        assert_eq!(
            written(|out| float::put_f32(out, text.parse().unwrap())),
            text
        );
    }
}

#[test]
fn escaped_text_reads_back_through_a_json_parser() {
    let mut random = fastrand::Rng::with_seed(5);
    let unquote = |text: String| serde_json::from_str::<String>(&format!("\"{text}\"")).unwrap();
    for _ in 0..3000 {
        let mut text: String = (0..random.usize(0..90))
            .map(|_| random.alphanumeric())
            .collect();
        for _ in 0..random.usize(0..3) {
            let odd = [random.char('\0'..'\u{80}'), random.char(..), '"', '\\'];
            text.insert(
                text.floor_char_boundary(random.usize(0..90)),
                random.choice(odd).unwrap(),
            );
        }
        let escaped = |escapes: &Escapes| written(|out| escapes.put(out, text.as_bytes()));
        assert_eq!(escaped(&escape::VERBATIM), text);
        assert_eq!(unquote(escaped(&escape::CANAL)), text);
        assert_eq!(unquote(escaped(&escape::DEBEZIUM)), text);
        assert_eq!(
            unquote(unquote(escaped(&escape::CANAL_DOCUMENT_QUOTED))),
            text
        );
    }
}

#[test]
fn any_bytes_in_any_character_set_become_utf8() {
    let mut random = fastrand::Rng::with_seed(6);
    for set in (0..256).filter_map(Charset::from_collation) {
        for _ in 0..40 {
            let bytes: Vec<_> = (0..4 * random.usize(1..9)).map(|_| random.u8(..)).collect();
            let text = written(|out| charset::put_text(out, &bytes, set, &escape::CANAL));
            assert!(
                serde_json::from_str::<String>(&format!("\"{text}\""))
                    .is_ok_and(|it| !it.is_empty())
            );
        }
    }
}

/// `{"a": [1, "x"]}`, as MySQL stores it.
const DOCUMENT: &[u8] = b"\x00\x01\x00\x18\x00\x0b\x00\x01\x00\x02\x0c\x00a\x02\x00\x0c\x00\x05\x01\x00\x0c\x0a\x00\x01x";

fn edit(operation: u8, path: &str, value: &[u8]) -> Vec<u8> {
    let mut edit = [&[operation, path.len() as u8], path.as_bytes()].concat();
    if !value.is_empty() {
        edit.push(value.len() as u8);
        edit.extend(value);
    }
    edit
}

#[test]
fn edits_rebuild_the_document() {
    let edits = [
        edit(1, r#"$."b \"c""#, b"\x04\x01"),
        edit(2, "$.a[0]", b""),
        edit(0, "$.a[last]", b"\x05\xff\xff"),
    ];
    let mut edited = Vec::new();
    json_diff::apply(DOCUMENT, &edits.concat(), &mut edited, limits::get()).unwrap();
    let text = written(|out| put_document::<false>(out, &edited, JsonStyle::Canal).unwrap());
    assert_eq!(text, r#"{"a": [-1], "b \"c": true}"#);
    assert!(
        json_diff::apply(
            DOCUMENT,
            &edit(2, "$.absent", b""),
            &mut Vec::new(),
            limits::get()
        )
        .is_err()
    );

    edited.clear();
    json_diff::apply(
        DOCUMENT,
        &edit(0, "$.a[0]", b"\x05\x01\x00"),
        &mut edited,
        limits::get(),
    )
    .unwrap();
    assert!(edited != DOCUMENT && binary::same_document(&edited, DOCUMENT, limits::get()));
}

#[test]
fn a_damaged_document_gives_an_error_or_bounded_text() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..20_000 {
        let mut damaged = DOCUMENT.to_vec();
        for _ in 0..random.usize(1..4) {
            damaged[random.usize(..DOCUMENT.len())] =
                random.u8(..) >> random.choice([0, 4]).unwrap();
        }
        let mut out = Vec::new();
        _ = put_document::<true>(&mut out, &damaged, JsonStyle::Canal);
        _ = json_diff::apply(
            &damaged,
            &edit(1, "$.a[1]", DOCUMENT),
            &mut out,
            limits::get(),
        );
        assert!(out.len() < 2000);
    }
}

#[test]
fn short_base64_agrees_with_the_library() {
    let mut random = fastrand::Rng::with_seed(7);
    for len in (1..=6).cycle().take(6000) {
        let number = random.u64(..);
        assert_eq!(
            written(|out| out.writing(|out| put_short_base64(out, number, len))),
            base64::prelude::BASE64_STANDARD.encode(&number.to_be_bytes()[8 - len..])
        );
    }
}
