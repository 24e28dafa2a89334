"""A reply is never right by accident, and an ordinary right reply is still read."""

import pytest

from hf_copt.evaluation.graders.choice import chosen_letters
from hf_copt.evaluation.graders.grader import MAX_JUDGED_CHARACTERS, Grader, Pair
from hf_copt.evaluation.graders.judge import judge_prompt

# A reply, the answers for which it is right, and those for which it must not be.
MATH = [
    ("The answer is 5 km.", ["5 km", "5 kilometres", "5", r"5\text{ km}", "5km"], ["5 m", "5m", "5 km/h", "5 km²"]),
    (r"\boxed{5 \text{ km}}", ["5 km", "5"], ["5 m", r"5\,\mathrm{m}", "5 miles"]),
    (r"It is $\boxed{5}$ hours.", ["5 h", "5 hrs", "5"], ["5 minutes"]),
    (r"\boxed{5\,\mathrm{m/s}^2}", ["5 m/s^2", "5 m/s²", "5"], ["5 m/s", "5 m"]),
    ("It goes at 60 km/h.", ["60 kilometers per hour", "60 km/h", "60"], ["60 mph", "60 m/s", "60 km"]),
    ("It goes at 6 m/s.", ["6 m/s", "6"], ["6 km/h"]),
    ("The area is 15 square centimeters.", [r"15\mbox{ cm}^2", "15 cm²"], ["15 cm", "15 cm^3", "15 m²"]),
    ("The area is 15 m².", ["15", "15 square metres"], ["225", "2", "15 m"]),
    ("The wall is 5m long.", ["5", "5 m", "5m"], ["5 cm", "5 g"]),
    ("The answer is 5 mg.", ["5 milligrams"], ["5 g", "5 kg", "5 Mg"]),
    ("The answer is 5 mW.", ["5 mW"], ["5 MW", "5 W"]),
    ("The answer is 8 GB.", ["8 GB"], ["8 MB", "8 Gb"]),
    ("The answer is 3 PM.", ["3 pm", "3 p.m.", "3:00 PM", "3pm"], ["3 AM", "3 a.m.", "3am"]),
    ("We meet at 3:30 p.m.", ["3:30 PM"], ["3:30 AM"]),
    ("It was in 300 BC.", ["300 BCE"], ["300 AD"]),
    ("It is 20°C.", ["20 degrees Celsius", "20", "20 °C"], ["20°F", "20 K"]),
    (r"\boxed{90^\circ}", ["90", "90 degrees"], ["90 radians"]),
    ("It costs €5.", ["5 euros", "€5", "5", "5 €"], ["$5", "£5", "5 cents"]),
    ("She makes $18 per day.", ["$18", "18 dollars", r"\$18", "18"], ["18 cents", "€18"]),
    ("He walks 5 m north.", ["5 m north", "5 m"], ["5 m south"]),
    ("It is a $20 loss.", ["$20 loss"], ["$20 profit"]),
    ("She has 5 red apples.", ["5 apples", "5"], ["5 green apples", "5 pears"]),
    ("The answer is March 5.", ["March 5", "5 March"], ["April 5", "5 April"]),
    ("The answer is Apollo 11.", ["Apollo 11"], ["Gemini 11"]),
    (r"\boxed{2m}", ["2m", "m + m"], ["2"]),
    (r"\boxed{5t}", ["5t"], ["5", "5s"]),
    (r"\boxed{2ab}", ["2ba"], ["2"]),
    (r"\boxed{2}", ["2", "2 m"], ["2x", "2ab", "less than 2"]),
    ("The answer is negative 5.", ["-5"], ["5"]),
    ("The answer is minus five.", ["-5"], ["5"]),
    ("It is 5 degrees below zero.", [], ["5", "0"]),
    ("The answer is seven.", ["7", "seven"], ["17"]),
    ("7", ["seven", "Seven."], ["seventy"]),
    ("One.", ["1"], []),
    ("The answer is twenty-one.", ["21"], ["20", "1"]),
    ("There are two thousand three hundred and five.", ["2305"], ["5"]),
    ("A hundred.", ["100"], []),
    ("The answer is two thirds.", ["2/3"], ["2"]),
    ("It takes two and a half hours.", ["2.5"], ["2"]),
    ("three point one four", ["3.14"], ["4"]),
    ("The answer is 5 squared.", [], ["5"]),
    ("Of the 5 apples, three are left.", ["3"], ["5"]),
    ("Of the 5 apples, one is left.", ["1"], ["5"]),
    ("I cannot answer this one.", [], ["1"]),
    ("He pays $300 for two monitors.", ["300"], ["2"]),
    ("She has 18 eggs after 3 days.", ["18"], ["3"]),
    ("Ann has 4 and Bob has 6.", [], ["4", "6"]),
    ("The answer is 5 or 6.", [], ["5", "6"]),
    ("The answer is 5 apples, or maybe 6.", [], ["5", "6"]),
    ("It is between 5 and 6.", [], ["5", "6"]),
    ("It takes 5 to 6 days.", [], ["5", "6"]),
    ("The answer is more than 5.", [], ["5"]),
    ("It can't be 5.", [], ["5"]),
    ("We have 3 boxes. The total is not 5.", [], ["5", "3"]),
    ("It is 6, not 5.", ["6"], ["5"]),
    ("5 is wrong.", [], ["5"]),
    ("Is it 5?", [], ["5"]),
    ("The answer is 5. Had there been 4 boxes, the answer would be 8.", ["5"], ["8"]),
    (r"\boxed{5}. If it were odd, we would get \boxed{8}.", ["5"], ["8"]),
    ("The answer is 5. Some say the answer is 8.", [], ["8"]),
    ("The answer is 5. Wait, I slipped. The answer is 8.", ["8"], ["5"]),
    ("Answer: She has 5 apples and buys 2 more. That makes 7.", [], ["5"]),
    ("**Answer:** Janet makes $18 every day.\n\nShe starts with 16 eggs.", ["18"], ["16"]),
    ("The answer is about 12 hours.", ["12"], []),
    ("The answer is 12.5%.", ["12.5", "0.125"], []),
    ("No, it is not refunded after 30 days.", [], ["Yes, within 30 days", "Yes, it is refunded within 30 days."]),
    ("Das sind 1 250,5 Liter.", ["1250.5", "1.250,5"], ["1250"]),
    (r"\boxed{\frac{1}{2^{71}}}", ["2^{-71}"], [r"\frac{1}{2^{70}}", "0", "0.0"]),
    (r"\boxed{1 - 2^{-200}}", [r"1 - \frac{1}{2^{200}}"], ["1 - 2^{-201}", "1"]),
    (r"\boxed{(e^{-90}, \frac{1}{30!})}", [], [r"(e^{-91}, \frac{1}{30!})", r"(e^{-90}, \frac{1}{31!})"]),
    (r"\boxed{2^{80} + 1}", ["1 + 4^{40}"], ["2^{80}"]),
    ("1.0000001", [], ["1", "1.0000002"]),
    ("33.333333", ["100/3"], []),
    (r"\boxed{-2} \quad \text{and} \quad \boxed{1}", ["1, -2"], ["1"]),
    ("The answer is March 5, 2024.", ["2024-03-05", "5 Mar 2024", "2024/3/5"], ["2024-05-03", "3/5/2024"]),
    ("2024-01-31", ["31.01.2024", "1/31/2024"], ["30.01.2024"]),
    (r"\boxed{2^{99999 \cdot 99999}}", [], ["2"]),
    ("The answer is 50%.", ["50", "50 percent"], ["50 m"]),
    ("The answer is 101_2.", ["101_2"], ["101_3"]),
    ("The answer is 2 hours 30 minutes.", ["2 hours 30 minutes"], ["2 hours", "2", "30"]),
    ("The answer is 5 miles an hour.", ["5 mph"], ["5 miles"]),
    ("The answer is 5 in the morning.", ["5 AM"], ["5 PM"]),
    ("The answer is 5 thousandths.", ["0.005"], ["5"]),
    ("1. Add them.\n2. I cannot finish.", [], ["2"]),
    ("The answer is 4. A common wrong answer is 5.", ["4"], ["5"]),
    ("I don't think the answer is 5.", [], ["5"]),
    ("The answer is 5. Wait, no, it's 6.", [], ["5"]),
    ("Answer: 5\n\nCorrection: 6", [], ["5"]),
    ("\\boxed{5}\nWait, let me check. Yes: \\boxed{5}", ["5"], []),
    ("The answer is 12. I apologize, that should be 13.", [], ["12"]),
    ("**Answer:** 12\n\nHowever, we forgot the tax, so the total is 13.", [], ["12"]),
    ("Answer: 12\nShe has 6, so 6 more come. So she has 12 after 2 days.", ["12"], ["6", "2"]),
    ("The answer is 12 for boys and 15 for girls.", [], ["12", "15"]),
    ("The answer is the square root of 12.", [], ["12"]),
    ("The answer is 12 lakh.", ["1200000"], ["12"]),
    ("At least 5.", [], ["5"]),
    ("Before 1969.", [], ["1969"]),
    ("I cannot answer question 5.", [], ["5"]),
    ("Step 5: add them up.", [], ["5"]),
    ("A common mistake is to answer 5.", [], ["5"]),
    ("AD 44", ["44 AD", "44"], ["44 BC"]),
    ("3.1.2", ["3.1.2"], ["3.10.2"]),
    ("The answer is 30 days before.", ["30 days", "30 days before"], ["30 days after"]),
    ("Answer: [1, 2]", ["[1,2]"], ["[2, 1]", "(1, 2)"]),
]
EXACT = [
    ("Answer: 'abc'", ["'abc'", '"abc"'], ["'ABC'", "'abc '"]),
    ("**Answer:** `{'a': 1, 'b': 2}`", ["{'b': 2, 'a': 1}"], ["{'a': '1', 'b': 2}"]),
    ("Answer:\n```python\n[1, 2]\n```", ["[1,2]"], ["[2, 1]"]),
    ("Answer: 12", ["12"], ["'12'"]),
    ("2*3", [], ["23"]),
    ("Answer: Yes", ["true", "yes"], ["false"]),
    ("No, it is not.", ["no", "False"], ["yes"]),
    ("Yes, at first sight. But it sinks. So no.", [], ["yes"]),
    ("Yes, at first glance. But actually, no.", [], ["yes"]),
    ("Answer: Paris\nActually, it's Lyon.", [], ["Paris"]),
    ("Paris\nBut I don't think that this one is correct.", [], ["Paris"]),
    ("No, wait, yes.", [], ["no"]),
    ("Yes, or maybe no.", [], ["yes", "no"]),
    ("No, that is not true.", ["no"], ["yes"]),
    ("No one knows.", [], ["no"]),
    ("Paris\nRome\nOslo", [], ["Paris"]),
    ("The answer is Paris. Had you said Italy, the answer would be Rome.", ["Paris"], ["Rome"]),
]


@pytest.mark.parametrize(
    ("kind", "reply", "right", "wrong"), [("math", *case) for case in MATH] + [("exact", *case) for case in EXACT]
)
def test_a_reply_is_right_only_for_what_it_says(kind, reply, right, wrong):
    assert [answer for answer in right + wrong if Grader(kind).correct(reply, answer)] == right


PICKS = {
    "D": [
        "D. Whale",
        "Whale",
        "Answer: D. Whales are not fish.",
        "### Final Answer\n\n**D. Whale**",
        "A. Trout - no\nB. Shark - no\nD. Whale - yes\n\n**D. Whale**",
        "The answer is the whale, not the shark.",
        "**D) Whale**\n\nA trout is a fish. B and C have gills.",
        "The answer is D, not B.",
        "The answer is D because it does not have gills.",
        "The correct answer is (D) Whale, since B is a fish.",
        "The answer is D. Had it asked for a fish, the answer would be A.",
        "The answer is B. Wait, that has gills. The answer is D.",
        "A is wrong. B is wrong. Therefore, D is correct.",
        "B is ruled out by its gills, so D.",
        "A. Trout: a fish\nB. Shark: a fish\nD. Whale: a mammal\n\nAnswer: D",
        "The correct answer is:\n\nD. Whale",
        "The mammal is the whale.",
        "Final answer: option D",
        "Answer: D\nExplanation: A is not a mammal, so B and C are not either.",
        "The only mammal here is **D. Whale**.",
    ],
    "AC": ["Answer: A and C", "A, C", "AC", "The answers are A and C.", r"\boxed{A, C}", "A and C are correct."],
    None: [
        "Answer: B is ruled out by its gills, so D.",
        "Answer: B cannot be right.",
        "Answer: B? No.",
        "The answer is B, or maybe D.",
        "The answer is B/D.",
        "The answer is not B.",
        "The answer is B. Whale",
        "The answer is D. Some say that the answer is B.",
        "Many think the answer is B, but it is D.",
        "I don't think the answer is B.",
        "Option B is a fish.",
        "B has gills.",
        "We can eliminate B.",
        "We can rule out: B",
        "B. Shark is wrong.",
        "Let us look at B first.",
        "I would never choose B.",
        "I doubt that B is correct.",
        "Is it B?",
        "Answer: B. No, wait, D.",
        "Answer: B, however, has gills. D is right.",
        "A common answer is B, but that is a mistake.",
        "A. Trout\nB. Shark",
        "Anything but B.",
        "A shark has gills.",
        "It is not the shark.",
        "Unlike the shark, it breathes air.",
        "The answer is F.",
        "You said the answer is B, which is wrong.",
        "B. Shark is often chosen, but the whale is right.",
        "The answer is B. Actually, no: C.",
        "Answer: B\n\nHmm, on second thought, C.",
        "If the answer is B, then it has no gills, which is false.",
        "The least likely answer is B.",
        "Many people think that B is correct. They are mistaken.",
    ],
}


@pytest.mark.parametrize(("reply", "letters"), [(reply, letters) for letters in PICKS for reply in PICKS[letters]])
def test_a_choice_is_picked_only_by_asserting_it(reply, letters):
    assert chosen_letters(reply, ["Trout", "Shark", "Eel", "Whale"]) == letters


def test_the_questions_own_numbers_are_not_the_result():
    reply, question = "So 5 people paint it in 48 hours.", "How long do five people take?"
    assert [Grader("math").verdict(Pair(reply, answer, True, question=question)) for answer in ("48", "5")] == [1, 0]


def test_a_reply_that_was_cut_short_gives_only_an_answer_that_it_marks():
    replies = ("First, 3 + 4 = 7", r"\boxed{7}. To check this, we")
    assert [Grader("math").verdict(Pair(reply, "7", True, cut_short=True)) for reply in replies] == [None, True]


@pytest.mark.parametrize(
    "replies",
    [
        ("No, it cannot be refunded after 30 days.", "Yes, it can be refunded within 30 days."),
        ("Take the pills for 7 days.", "Avoid the pills for 7 days."),
        ("Answer: sell all 40 shares.", "Answer: keep all 40 shares."),
        ("The answer is 30 days, so you are too late.", "The answer is 30 days, so you are in time."),
        (r"Yes, it is covered for \boxed{30} days.", r"No, it is not covered after \boxed{30} days."),
        ("(a) \\boxed{3}\n(b) \\boxed{5}", "(a) \\boxed{4}\n(b) \\boxed{5}"),
        ("Sell 3. I'm not sure that is correct.\nGood luck!", "Keep 3. I'm not sure that is correct.\nGood luck!"),
    ],
)
def test_free_text_never_agrees_by_a_number(replies):
    assert isinstance(Grader("math", guessed=True).verdict(Pair(*replies, False)), Pair)
    assert not Grader("math").agree(*replies)


@pytest.mark.parametrize(
    ("reply", "answer"), [("Beatles", "The Beatles"), ("Obama", "Barack Obama"), ("Seven.", "7"), ("1,066", "1066")]
)
def test_what_may_be_another_spelling_goes_to_the_judge(reply, answer):
    assert isinstance(Grader("exact", guessed=True).verdict(Pair(reply, answer, True)), Pair)


def test_marked_results_need_no_judge():
    grader = Grader("math", guessed=True)
    assert grader.verdict(Pair("So the answer is 12 eggs.", r"3 * 4 gives $\boxed{12}$", False)) is True
    assert grader.verdict(Pair("She has 12 eggs.", "13", True)) is False


def test_the_judge_sees_all_of_a_text_that_marks_no_answer():
    filler = "And so on. " * 500
    assert "Never do it." in judge_prompt("?", Pair(f"{filler}Never do it. {filler}", "Do it.", False))
    assert len(judge_prompt("?", Pair(f"{filler * 9}Answer: 7", "7", True))) < len(filler)
    assert Grader("judge").verdict(Pair("x" * (MAX_JUDGED_CHARACTERS + 1), "Do it.", False)) is None
