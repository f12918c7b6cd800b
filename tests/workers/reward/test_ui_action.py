import json

import numpy as np
import pytest

from workers.reward.builtin.grounding import ui_action

BOX = {"action": "click", "bbox": [10, 20, 30, 40]}


def tool_call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'computer_use', 'arguments': arguments})}\n</tool_call>"


def score(response, answer, **columns):
    return ui_action(response, answer, columns)["score"]


@pytest.mark.parametrize(
    "spelling",
    [
        "click(X, Y)",
        "click(x=X, y=Y)",
        "click(y=Y, x=X)",
        "tap(X,Y)",
        "Click [X, Y]",
        "click at (X, Y)",
        "CLICK <point>[[X, Y]]</point>",
        "left_click(coordinate=[X, Y])",
        "click(point=(X, Y))",
        "Thought: Of the 3, 4 icons (at 900, 900), type is first.\nAction: click(start_box='(X,Y)')",
        "Action: click(start_box='<|box_start|>(X,Y)<|box_end|>')",
        "click(point='<point>X Y</point>')",
        "click(start_box='[X, Y, X, Y]')",
        "I see items 11, 22 and it's the second. click(X, Y)",
        "The icon(s) at 11, 22 don't help. I will click on (X, Y).",
        "<think>click(11, 22)?</think><answer>click(X, Y)</answer>",
        "```python\nimport pyautogui\npyautogui.click(x=X, y=Y, button='left')\n```",
        "<answer>[{'action': 'click', 'point': [X, Y], 'input_text': 'no input text'}]</answer>",
        '{"thought": "Not 11, 22", "action": "click", "x": X, "y": Y}',
        '```json\n{\n  "action_type": "CLICK",\n  "position": {\n    "x": X,\n    "y": Y\n  }\n}\n```',
        'Action: Tap 11, 22.\n<tool_call>{"name": "phone", "arguments": {"action": "click", "coordinate": [X, Y]}}',
        '{"name": "click", "arguments": "{\\"x\\": X, \\"y\\": Y}"}',
        'do(action="Tap", element=[X, Y])',
        "action: click, coordinate: [X, Y]",
        "Action: click\nCoordinate: (X, Y)",
    ],
)
def test_every_spelling_of_a_click_is_graded_by_its_point(spelling):
    def click(x, y):
        return spelling.replace("X", str(x)).replace("Y", str(y))

    assert [score(click(*point), BOX) for point in ((15, 35), (35, 15), (500, 35))] == [1, 0, 0]
    assert [score(f"click({x}, 335)", click(115, 335)) for x in (115, 500)] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "scroll(down)",
            ["scroll(direction='down')", "SCROLL [DOWN]", "scroll down", "pyautogui.scroll(-5)", "scroll_down()"],
            ["scroll(up)", "scroll()", "pyautogui.scroll(5)", "swipe(down)", "scroll up or down", "scroll(up, down)"],
        ),
        (
            "scroll(start_box='(500,500)', direction='up')",
            [
                tool_call(action="scroll", pixels=300),
                "[{'action': 'scroll', 'point': [-100, -100], 'input_text': 'up'}]",
            ],
            [tool_call(action="scroll", pixels=-300), "scroll(start_box='(500,500)', direction='left')"],
        ),
        (
            {"action": "type", "text": "Hello, world (2)"},
            ["type(content='Hello, world (2)\\n')", 'pyautogui.write("hello, world (2)")', "TYPE [Hello, world (2)]"],
            ["type(content='Hello')", "type()", "type('Hello, world (3)')", "click('Hello, world (2)')"],
        ),
        ('type(text="it\'s 10, 20")', ["type('it\\'s 10, 20')"], ["type('its 10, 20')"]),
        ("type('北京')", [tool_call(action="type", text="北京")], [tool_call(action="type", text="上海")]),
        ("type(hello)", ["type hello", "type('hello')"], ["type(goodbye)"]),
        (
            "hotkey(key='ctrl c')",
            ["pyautogui.hotkey('ctrl', 'c')", tool_call(action="key", keys=["ctrl", "c"]), "press('Control+C')"],
            ["hotkey(key='ctrl v')", "press('c')"],
        ),
        ("press_back()", [tool_call(action="system_button", button="Back"), "navigate_back"], ["press_home()"]),
        ("click(100, 200)", ["click(110, 190)"], ["click(130, 200)", "click()", "long_press(100, 200)"]),
        ("click(0.5, 0.25)", ["click(0.51, 0.25)"], ["click(0.6, 0.25)"]),
        ({"action": "click", "point": np.array([100, 200])}, ["click(100, 200)"], ["click(200, 100)"]),
        (
            "left_double(start_box='(100,200)')",
            ["pyautogui.doubleClick(100, 200)", "pyautogui.click(100, 200, clicks=2)", "double click (100, 200)"],
            ["click(100, 200)", "pyautogui.click(100, 200, button='right')"],
        ),
        (
            "drag(start_box='(100,200)', end_box='(500,600)')",
            ["drag(100, 200, 500, 600)", "drag(end_point=[500, 600], start_point=[100, 200])"],
            ["drag(500, 600, 100, 200)", "drag(100, 200, 900, 900)"],
        ),
        (
            tool_call(action="swipe", coordinate=[500, 900], coordinate2=[500, 100]),
            ["swipe(up)", "swipe(300, 700, 310, 200)"],
            ["swipe(500, 100, 500, 900)"],
        ),
        ("open_app(app_name='Maps')", [tool_call(action="open", text="maps")], ["open_app(app_name='Mail')"]),
        (tool_call(action="terminate", status="success"), ["terminate(status='success')"], ["terminate('failure')"]),
        ("finished(content='It is done.')", ["finished()"], ["wait()"]),
        ("click(5)", ["click [5]", "click(index=5)"], ["click(7)"]),
        ("type [10, 20, 30, 40]", ["type(15, 25)", "type(15, 25, 'hi')"], ["type(50, 50)", "type('15, 25')"]),
        ("type('1,000')", ["type 1,000"], ["type 2,000"]),
        ({"action": "click", "rect": [10, 20, 30, 40]}, ["click(15, 25)"], ["click(50, 50)"]),
        ("zoom(in)", ["zoom(in)"], ["zoom(out)", "pinch(in)"]),
        (
            BOX,
            ["Do not click(900, 900). click(15, 25)"],
            [
                "click(15, 25) or click(50, 50)",
                "click(15, 25) or (50, 50)",
                "<think>click(15, 25)",
                "click(15, 25)\nwait()",
            ],
        ),
    ],
)
def test_an_action_needs_the_arguments_that_the_row_gives(answer, right, wrong):
    assert [response for response in right + wrong if score(response, answer)] == right


def test_columns_supply_the_target_and_the_text():
    typed = [f"[{{'action': 'type', 'point': [-100, -100], 'input_text': '{text}'}}]" for text in ("tea", "milk")]
    assert [score(text, "type", gt_bbox=[-100, -100], gt_input_text="tea") for text in typed] == [1, 0]
    assert [score(f"click({x}, 200)", "click", gt_bbox=[100, 200]) for x in (105, 300)] == [1, 0]
    assert [score(f"click({x}, 200)", "click(100, 200)", bbox=[0, 0, 400, 400]) for x in (300, 500)] == [1, 0]


def test_the_radius_is_a_setting():
    assert [ui_action("click(150, 200)", "click(100, 200)", {}, radius=radius)["score"] for radius in (49, 50)] == [
        0,
        1,
    ]
