use super::*;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

/// The data of each event.
type Events = Vec<String>;

fn build_block_start(index: usize, block: &str) -> String {
    format!(r#"{{"type":"content_block_start","index":{index},"content_block":{block}}}"#)
}

fn build_delta(index: usize, delta: impl std::fmt::Display) -> String {
    format!(r#"{{"type":"content_block_delta","index":{index},"delta":{delta}}}"#)
}

fn build_message(blocks: impl IntoIterator<Item = String>, stop_reason: &str) -> Events {
    let first = json!({ "type": "message_start", "message": { "id": "m", "usage": { "input_tokens": 7 } } });
    let last = json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason } });
    [first.to_string()]
        .into_iter()
        .chain(blocks)
        .chain([last.to_string(), r#"{"type":"message_stop"}"#.into()])
        .collect()
}

fn encode_events(events: &Events, newline: &str) -> Vec<u8> {
    let format_frame =
        |data: &String| format!("event: {}{newline}data: {data}{newline}{newline}", data.split('"').nth(3).unwrap());
    events.iter().map(format_frame).collect::<String>().into()
}

/// Returns the response, and the text that was passed to `on_text`.
fn assemble_chunks<'a>(
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> Result<(ProviderResponse, String), ProviderError> {
    let mut assembler = ResponseAssembler::new(1000);
    let mut streamed_text = String::new();
    for chunk in chunks {
        assembler.push_chunk(chunk, &mut |text| streamed_text.push_str(text))?;
    }
    Ok((assembler.into_response()?, streamed_text))
}

fn assemble_events(events: Events) -> Result<ProviderResponse, ProviderError> {
    assemble_chunks([&*encode_events(&events, "\n")]).map(|(response, _)| response)
}

#[derive(Clone, Debug)]
enum BlockSpec {
    Text(Vec<String>),
    Thinking(Vec<String>),
    Call(String, Vec<Index>),
    Unknown(String),
}

fn list_split_offsets(length: usize, split_points: &[Index]) -> Vec<usize> {
    let mut offsets: Vec<_> = split_points.iter().map(|point| point.index(length + 1)).chain([0, length]).collect();
    offsets.sort_unstable();
    offsets
}

/// Returns the events for `block_specs`, the expected content and the expected text.
fn build_stream(block_specs: &[BlockSpec]) -> (Events, String, String) {
    let mut events = Vec::new();
    let mut blocks = Vec::new();
    let mut streamed_text = String::new();
    for (index, block_spec) in block_specs.iter().enumerate() {
        match block_spec {
            BlockSpec::Text(pieces) => {
                events.push(build_block_start(index, r#"{"text":"","type":"text"}"#));
                events.extend(
                    pieces.iter().map(|text| build_delta(index, json!({ "type": "text_delta", "text": text }))),
                );
                let text = pieces.concat();
                blocks.extend((!text.trim().is_empty()).then(|| json!({ "text": text, "type": "text" }).to_string()));
                streamed_text += &text;
            }
            BlockSpec::Thinking(pieces) => {
                events.push(build_block_start(index, r#"{"type":"thinking","thinking":""}"#));
                events.extend(
                    pieces.iter().map(|text| build_delta(index, json!({ "type": "thinking_delta", "thinking": text }))),
                );
                events.push(build_delta(index, json!({ "type": "signature_delta", "signature": "c2ln" })));
                blocks
                    .push(json!({ "type": "thinking", "thinking": pieces.concat(), "signature": "c2ln" }).to_string());
            }
            BlockSpec::Call(input, split_points) => {
                let format_block =
                    |input| format!(r#"{{"type":"tool_use","id":"t{index}","input":{input},"name":"n","z":1.0}}"#);
                events.push(build_block_start(index, &format_block("{}")));
                for &[from, to] in list_split_offsets(input.len(), split_points).array_windows() {
                    let piece = &input[input.floor_char_boundary(from)..input.floor_char_boundary(to)];
                    events.push(build_delta(index, json!({ "type": "input_json_delta", "partial_json": piece })));
                }
                blocks.push(format_block(input));
            }
            BlockSpec::Unknown(value) => {
                let block = format!(r#"{{"z\u0041":{value},"type":"new"}}"#);
                events.extend([build_block_start(index, &block), r#"{"type":"new_event","delta":3}"#.into()]);
                blocks.push(block);
            }
        }
    }
    (build_message(events, "tool_use"), format!("[{}]", blocks.join(",")), streamed_text)
}

fn generate_block_specs() -> impl Strategy<Value = Vec<BlockSpec>> {
    let generate_text = || prop::collection::vec(any::<char>(), 0..6).prop_map(String::from_iter);
    let generate_pieces = || prop::collection::vec(generate_text(), 0..4);
    let generate_object = || {
        (generate_text(), "-?[1-9][0-9]{0,40}(\\.[0-9]{0,20}0)?")
            .prop_map(|(text, number)| format!(r#"{{"z": {},"a" :[{number}]}}"#, Value::from(text)))
    };
    let block = prop_oneof![
        generate_pieces().prop_map(BlockSpec::Text),
        generate_pieces().prop_map(BlockSpec::Thinking),
        (generate_object(), generate_split_points())
            .prop_map(|(input, split_points)| BlockSpec::Call(input, split_points)),
        generate_object().prop_map(BlockSpec::Unknown),
    ];
    prop::collection::vec(block, 0..5)
}

fn generate_split_points() -> impl Strategy<Value = Vec<Index>> {
    prop::collection::vec(any::<Index>(), 0..20)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn content_is_preserved_at_any_chunk_boundary(block_specs in generate_block_specs(), split_points in generate_split_points(), newline in "\n|\r\n|\r") {
        let (events, content, text) = build_stream(&block_specs);
        let bytes = encode_events(&events, &newline);
        let offsets = list_split_offsets(bytes.len(), &split_points);
        let (response, streamed_text) = assemble_chunks(offsets.array_windows().map(|&[from, to]| &bytes[from..to])).unwrap();
        prop_assert_eq!((response.content.as_str(), &*response.stop_reason, streamed_text), (&*content, "tool_use", text));
    }

    #[test]
    fn truncated_stream_is_a_transient_error(block_specs in generate_block_specs(), end: Index) {
        let bytes = encode_events(&build_stream(&block_specs).0, "\n");
        let received = &bytes[..end.index(bytes.len())];
        let error = assemble_chunks([received]).unwrap_err();
        prop_assert_eq!(error.kind, ProviderErrorKind::Transient);
        let has_message_start = received.windows(2).any(|pair| pair == b"\n\n");
        match error.billing {
            Billing::AtMost(billed) => prop_assert!(has_message_start && billed.usage.input_tokens == 7),
            billing => prop_assert!(!has_message_start && billing == Billing::Free),
        }
    }

    #[test]
    fn corrupted_stream_yields_an_error_or_valid_blocks(block_specs in generate_block_specs(), index: Index, byte: u8) {
        let mut bytes = encode_events(&build_stream(&block_specs).0, "\n");
        *index.get_mut(&mut bytes) = byte;
        match assemble_chunks([&*bytes]) {
            Ok((response, _)) => prop_assert!(response.content.parse::<Vec<&RawValue>>().is_ok()),
            Err(error) => prop_assert_eq!(error.kind, ProviderErrorKind::Transient),
        }
    }
}

#[test]
fn output_bound_of_a_failed_stream_covers_hidden_thinking() {
    let get_output_bound = |tail: &[&String]| {
        let events = build_message([], "end_turn").into_iter().take(1).chain(tail.iter().copied().cloned()).collect();
        match assemble_events(events).unwrap_err().billing {
            Billing::AtMost(billed) => billed.usage.output_tokens,
            billing => panic!("expected an upper bound, got {billing:?}"),
        }
    };
    let block = r#"{"type":"thinking","thinking":""}"#;
    let thinking = build_block_start(0, block);
    let build_signature =
        |length| build_delta(0, json!({ "type": "signature_delta", "signature": "s".repeat(length) }));
    let error =
        json!({ "type": "error", "error": { "type": "overloaded_error", "message": "Overloaded" } }).to_string();
    let stop =
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 9 } });

    assert_eq!(get_output_bound(&[]), 0);
    assert_eq!(get_output_bound(&[&thinking]), 1000);
    assert_eq!(get_output_bound(&[&thinking, &error]), block.len() as u64);
    assert_eq!(get_output_bound(&[&thinking, &build_signature(400)]), block.len() as u64 + 402);
    assert_eq!(get_output_bound(&[&thinking, &build_signature(4000)]), 1000);
    assert_eq!(get_output_bound(&[&thinking, &build_signature(400), &stop.to_string()]), 9);
}

#[test]
fn citations_compactions_and_split_surrogates_are_kept() {
    let events = [
        build_block_start(0, r#"{"type":"compaction","content":null}"#),
        build_delta(0, r#"{"type":"compaction_delta","content":"So far","encrypted_content":"e"}"#),
        build_block_start(1, r#"{"citations":[],"type":"text","text":"a"}"#),
        build_delta(1, r#"{"type":"citations_delta","citation":{"z":1,"a":2}}"#),
        build_delta(1, r#"{"type":"text_delta","text":"\ud83d"}"#),
        build_delta(1, r#"{"type":"text_delta","text":"\ude00"}"#),
        build_delta(1, r#"{"type":"citations_delta","citation":{}}"#),
    ];
    let content = concat!(
        r#"[{"type":"compaction","content":"So far","encrypted_content":"e"},"#,
        r#"{"citations":[{"z":1,"a":2},{}],"type":"text","text":"a\ud83d\ude00"}]"#
    );
    assert_eq!(assemble_events(build_message(events, "end_turn")).unwrap().content.as_str(), content);
}

#[test]
fn invalid_tool_input_is_not_treated_as_empty() {
    for input in [r#"{"all": fal"#, r#"{},"name":"other""#, "[]", "null", " "] {
        for (sent_stop_reason, expected_stop_reason) in
            [("tool_use", "schema_enforcement_failed"), ("max_tokens", "max_tokens")]
        {
            let events = [
                build_block_start(0, r#"{"type":"tool_use","id":"t","name":"n","input":{}}"#),
                build_delta(0, json!({ "type": "input_json_delta", "partial_json": input })),
            ];
            let response = assemble_events(build_message(events, sent_stop_reason)).unwrap();
            assert_eq!(response.stop_reason, expected_stop_reason, "{input}");
            assert_eq!(response.content.as_str(), r#"[{"type":"tool_use","id":"t","name":"n","input":{}}]"#);
        }
    }
}

#[test]
fn tool_use_without_deltas_keeps_its_initial_input() {
    for (member, input) in [("", "{}"), (r#","input":{"a":1}"#, r#"{"a":1}"#)] {
        let events = [build_block_start(0, &format!(r#"{{"type":"tool_use","id":"t","name":"n"{member}}}"#))];
        let response = assemble_events(build_message(events, "tool_use")).unwrap();
        assert_eq!(
            response.content.as_str(),
            format!(r#"[{{"type":"tool_use","id":"t","name":"n","input":{input}}}]"#)
        );
        assert_eq!(response.stop_reason, "tool_use");
    }
}

#[test]
fn invalid_event_sequence_is_a_transient_error() {
    let text = r#"{"type":"text","text":""}"#;
    let cases = [
        vec![build_delta(0, r#"{"type":"text_delta","text":"a"}"#)],
        vec![build_block_start(0, text), build_block_start(0, text)],
        vec![build_block_start(0, text), build_delta(0, r#"{"type":"text_delta","text":7}"#)],
        vec![build_block_start(0, text), build_delta(0, r#"{"type":"text_delta","text":"\ud83d"}"#)],
        vec![build_block_start(0, r#"{"type":"tool_use","name":"n","input":{}}"#)],
        vec![build_block_start(0, "7")],
        build_message([], "end_turn"),
    ];
    for events in cases {
        assert_eq!(
            assemble_events(build_message(events.clone(), "end_turn")).unwrap_err().kind,
            ProviderErrorKind::Transient,
            "{events:?}"
        );
    }
}

#[test]
fn usage_is_overwritten_and_compactions_are_added() {
    let usage = json!({
        "input_tokens": null,
        "output_tokens": 5,
        "cache_creation_input_tokens": 30,
        "cache_creation": { "ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20 },
        "iterations": [
            { "type": "compaction", "input_tokens": 1000, "output_tokens": 100 },
            { "type": "message", "input_tokens": 7, "output_tokens": 5 },
        ],
    });
    let reports = [json!({ "output_tokens": 2, "cache_read_input_tokens": 3 }), usage];
    let events = reports.map(|usage| json!({ "type": "message_delta", "delta": {}, "usage": usage }).to_string());
    let response = assemble_events(build_message(events, "end_turn")).unwrap();
    let usage =
        Usage { input_tokens: 1007, output_tokens: 105, cache_read_input_tokens: 3, cache_creation_input_tokens: 30 };
    assert_eq!((response.usage, response.cache_write_1h_tokens), (usage, 20));
}

#[test]
fn event_type_may_be_only_in_the_data() {
    let events = build_message([build_block_start(0, r#"{"type":"text","text":"Hi"}"#)], "end_turn");
    let bytes: String = events.iter().map(|data| format!("data: {data}\n\n")).collect();
    let (response, _) = assemble_chunks([bytes.as_bytes(), b"data: [DONE]\n\n"]).unwrap();
    assert_eq!(response.content.as_str(), r#"[{"type":"text","text":"Hi"}]"#);
}

#[test]
fn oversized_response_is_rejected() {
    let chunks = std::iter::repeat_n(&[b':'; 1 << 16][..], 1025);
    assert_eq!(assemble_chunks(chunks).unwrap_err().to_string(), "the response exceeds 64 MiB");
}
