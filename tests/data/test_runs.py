"""What a whole run takes from the chat template."""

import datetime
import json

from tests.support import CHAT_TEMPLATE, rollouts, tiny_tokenizer, train

END_OF_TURN = 3  # <unk>, which the model does not name as a stop token


def test_the_templates_end_of_turn_ends_a_reply_to_a_chat(project):
    settings = {
        "data__chat_template_args": {"chat_template": CHAT_TEMPLATE.replace("</s>", "<unk>\n")},
        "rollout__group_size": 8,
        "run__steps": 1,
    }
    samples = rollouts(train(project, "chat", **settings), 1)
    assert not any(END_OF_TURN in sample["completion_ids"][:-1] for sample in samples)
    assert {sample["finish_reason"] for sample in samples if sample["completion_ids"][-1] == END_OF_TURN} == {"stop"}
    samples = rollouts(train(project, "text", data__chat=False, **settings), 1)
    assert any(END_OF_TURN in sample["completion_ids"][:-1] for sample in samples)


def test_a_resumed_run_keeps_the_date_of_its_first_start(project):
    args = {"chat_template": "{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE}

    def date_in_prompts(step):
        result = train(project, data__chat_template_args=args, run__steps=step)
        return tiny_tokenizer().decode(rollouts(result, step)[0]["prompt_ids"])[:10]

    first = date_in_prompts(1)
    file = project.parent / "run/run.json"
    record = json.loads(file.read_text())
    assert datetime.datetime.fromisoformat(record["started"]).date().isoformat() == first
    file.write_text(json.dumps(record | {"started": "2001-02-03T23:59:00-11:00"}))
    assert [date_in_prompts(2), date_in_prompts(3)] == ["2001-02-03"] * 2
