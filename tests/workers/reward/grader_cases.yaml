# Model-written and model-labelled answers, by kind: [the row's answer, right final answers, wrong ones].
# A text with a box or a tag is a whole response. Any other is graded in a box, and in an <answer> block.
thinking:
  - ['7',
     ['<think>Maybe \boxed{6}. No.</think><answer>7</answer>', '<think><answer>6</answer>?</think> \boxed{7}',
      'It is \boxed{6}, I guess.</think> So \boxed{7}.', 'First \boxed{6}, and then I recount. <answer>7</answer>'],
     ['<think>Maybe \boxed{7}. No.</think><answer>6</answer>', '<think>So it is \boxed{7}', '<think>\boxed{7}</think>',
      '<think><answer>7</answer></think> I cannot tell.', 'It is \boxed{7}.</think><answer>6</answer>',
      '<think>a</think>\boxed{7}<think>Or rather', '<thinking>\boxed{7}</thinking><answer>8</answer>']]
  - ['<think>Maybe \boxed{6}. No.</think><answer>7</answer>', ['7'], ['6']]
  - ['<think>It is \boxed{6}?</think> The answer is 7.', ['7'], ['6']]
  - ['<think>It is \boxed{6}', [], ['6']]
  - ["She has 3 + 4 = <<3+4=7>>7 eggs.\nTwice that is 14.\n#### 14", ['14'], ['7']]
  - ['The sides are 3 and 4, so the hypotenuse is $\boxed{5}$.', ['5'], ['4']]
several boxes:
  - ['7',
     ['\boxed{6}. Wait, I missed one: \boxed{7}', '\boxed{7} \boxed{7}', 'It is \boxed{7}, not \boxed{6}.',
      'There are \boxed{3} red cubes and four blue cubes, so \boxed{7}.', '<answer>\boxed{7}</answer>', '$\boxed{7}$ cubes',
      '\boxed{\boxed{7}}', '**Final answer:** \[ \boxed{7} \]', '\boxed{7} or \boxed{7.0}'],
     ['\boxed{6} or \boxed{7}', '\boxed{5} \boxed{6} \boxed{7}', '$\boxed{6}$, but it could also be $\boxed{7}$',
      '<answer>6</answer><answer>7</answer>', '\boxed{7} or 8', 'It is 6 or \boxed{7}', 'It is not \boxed{7}.',
      '<answer>7</answer> \boxed{6}', '<answer>6</answer> \boxed{7}', '\boxed{7}. Wait, it is \boxed{6}', '<answer>7',
      '\boxed{7}. Actually the answer is 8.', '\boxed{}']]
  - ['2, 3', ['$x = \boxed{2}$ and $x = \boxed{3}$'], ['\boxed{3}']]
  - ['7',
     ['We get $\frac{14}{2}$ or $\boxed{7}$.', 'x must be less than \boxed{7}', "Step 1: \\boxed{3}\nStep 2: \\boxed{7}",
      'I put it in \boxed{}. \boxed{7}'],
     ['\boxed{7} is wrong.', 'If the small one counts, \boxed{6}; if it does not count, \boxed{7}.']]
  - ['\frac{1}{3}', ['\boxed{\frac13} or 0.33'], []]
  - ['B', ['The statement that is not correct is \boxed{B}.'], []]
sentences:
  - ['7',
     ['There are 7 cubes.', 'The answer is 7', '**7**', 'There are seven cubes in the picture.', '7 cubes', '图中有7个立方体。',
      '一共有七个。', 'The number of objects that are not red is 7.', 'There are 3 red and 4 blue cubes, so 7 in total.',
      '3 + 4 = 7', '7 (3 red and 4 blue)', '7, because 3 and 4 are added', 'It is 7, not 8.', 'The red one has 7 sides.',
      'The count in 2019 was 7.', 'I count 7 cubes.', '7. There are 3 red cubes and 4 blue ones.', 'About 7', 'Answer: 7'],
     ['There are 17 cubes.', 'There are 7.5 cubes.', 'It is -7.', 'There are 7 cubes and 3 spheres.', 'There are 8 cubes.',
      'In row 7 there are 3 cubes.', 'seventeen', 'seventy-seven', 'KX7', '7x', 'x + 7', 'x - 7', 'x^7', '\sqrt{7}']]
  - ['There are 7 cubes.', ['7', 'seven', 'I see 7 objects.', 'There are 7 cubes.'], ['8', 'There are 8 cubes.']]
  - ['The side is 5 cm long.', ['5', '5 cm'], ['5 m', '6 cm']]
  - ['The length is $5\sqrt{3}$.', ['\sqrt{75}'], ['5', '3']]
  - ['0', ['There are no cubes.', 'zero', 'None', '0.0'], ['1', '0.0000001']]
  - ['red', ['The cube is red.', "It's red", 'Red is the color of the cube.', 'Red. It reflects the light.'],
     ['The cube is not red.', 'The cube is red and blue.', 'dark red', 'bored', 'The ball is blue and the cube is red.']]
  - ['left', ['It is on the left.'], ['It is on the right.']]
  - ['北京', ['首都是北京。', '答案：北京'], ['不是北京', '北京或上海']]
  - ['3', ['There are 3 cars, one of which is red.', 'The 2nd bar has a value of 3', '3 a day', 'Answer - 3', 'f(2) = 3'],
     ['I cannot tell whether it is 3', 'Is it 3? No.', 'anything but 3', "There aren't 3 cubes; there are 4"]]
  - ['The color is red.', ['red', 'It is red.'], ['blue', 'The ball is red.']]
  - ['metal', ['The object that is left of the cube is metal.', 'It is made of metal'], ['rubber']]
hedges:
  - ['7', [],
     ['7 or 8', '6 or 7', 'Either 7 or 8', 'It is not 7.', "I don't think it is 7", '7 is wrong', 'between 6 and 7', '6-7',
      'at least 7', 'more than 7', '7 or more', '1, 2, 3, 4, 5, 6, 7', '7 8', '7 (or maybe 8)', '>7', '7/8', '\pm 7',
      'The answer is 7. Or maybe 8.', 'The answer is 6. The answer is 7.', 'It could be 6, but maybe it is 7', '7或8',
      '不是7', '7 \text{ or } 8', 'x \neq 7', 'seven or eight']]
  - ['red', [], ['red or blue', 'not red', 'red, blue, green', 'red/blue', 'Red. Or maybe blue.', 'Red. Blue. Green.']]
  - ['2x + 1', [], ['2x + 1 or 2x - 1', 'It is not 2x+1', 'y = 3x or y = 2x+1']]
  - ['3:15', [], ['3:15 or 4:15', 'not 3:15']]
numbers:
  - [1000, ['1,000', '1000.0', '1{,}000', '1\,000', '10^3', 'one thousand', '１０００', '1e3', '1k', '一千'], ['1.000', '100', '1001']]
  - [3.0, ['3', '+3', 'x = 3', '\frac{6}{2}', 'three', '3rd'], ['3.01', '-3']]
  - ['0.5', ['1/2', '\frac12', '\dfrac{1}{2}', '.5', '½', '50\%', 'one half', '2/4'], ['0.5\%', '0.55', '5']]
  - ['\frac{1}{3}', ['0.333333', '2/6'], ['0.33', '1/4']]
  - ['-4', ['−4', 'negative four', '- 4', 'x=-4', 'It is -4'], ['4']]
  - ['7.75', ['7 3/4', '7\frac{3}{4}', '7¾'], ['7']]
  - ['1000000', ['1,000,000', '1 million', '100万'], ['1000001', '1']]
  - ['1234.56', ['1,234.56', '\$1,234.56'], ['1234.57', '1234.6']]
  - [123.4000015258789, ['123.4'], ['123.5']]
  - ['025', ['25'], ['250']]
  - ['x = 5', ['5', 'x=5'], ['y = 5', 'x = 6']]
  - ['2 \sqrt { 221 }', ['2\sqrt{221}', '\sqrt{884}', '2√221', '2*sqrt(221)', '2\sqrt{221} \approx 29.73'], ['29.7', '\sqrt{221}']]
  - ['\frac { 2 \sqrt { 2 } } { 5 }', ['\dfrac{2\sqrt2}{5}', '\frac{2}{5}\sqrt{2}', '\sin x = \frac{\sqrt{8}}{5}'], ['\frac{2}{5}']]
  - ['8.66', ['5\sqrt{3} \approx 8.66'], ['5\sqrt{3}', '7 \approx 8.66']]
  - ['12 \pi', ['12π', '12\pi \text{ cm}^2', '12 pi', 'The area is $12\pi$ square units.'], ['12', '12\pi r', '12 \pi h']]
  - ['18 + 6 \sqrt 3', ['6\sqrt{3}+18', '6(3+\sqrt{3})'], ['18']]
  - ['5', ['\log_2 32', '|-5|', '\sqrt{25}'], ['5e3', '5i']]
  - ['5!', ['120'], ['5']]
small magnitudes:
  - ['1.6 \times 10^{-19}', ['1.6e-19', '16 \times 10^{-20}', '1.6×10⁻¹⁹', '1.60 x 10^-19 C', '1.6\cdot10^{-19}'],
     ['3.2 \times 10^{-19}', '1.6 \times 10^{-18}', '0', '1.6', '-1.6e-19']]
  - [0.0000001, ['10^{-7}', '0.0000001'], ['0.0000002', '0']]
  - ['6.626e-34', ['6.626 \times 10^{-34} \text{ J s}'], ['6.626e-35', '6.7e-34']]
  - ['\frac{\sqrt{2}}{10^{20}}', ['\sqrt{2} \times 10^{-20}'], ['\frac{\sqrt{3}}{10^{20}}']]
  - ['1.6 \times 10^{-19} q', ['q \cdot 1.6 \times 10^{-19}'], ['3.2 \times 10^{-19} q']]
  - ['(10^{-9}, 1)', ['(0.000000001, 1)'], ['(2 \times 10^{-9}, 1)']]
units:
  - ['5 cm', ['5', '5 \text{ cm}', '5cm', '5\,\mathrm{cm}', '5 centimeters', '5厘米', '50 mm', '0.05 m', 'It is 5 cm long.'],
     ['5 m', '5 \text{ km}', '5 cm^2', '5 kg', '5 inches', '5 million', '6 cm', '5%', '5米', '5 square centimeters']]
  - ['5', ['5 cm', '5 \text{ m}', '5^\circ', '\$5', '5 apples'], ['5 million', '5k', '5万', '5t', '5\pi', '5 squared']]
  - ['24 \text{ cm}^2', ['24', '24 cm²', '24 square centimeters', '24 sq cm', '24平方厘米', '24 cm2'], ['24 cm', '24 cm^3']]
  - ['10 m/s', ['10', '36 km/h', '10 meters per second', '10 \mathrm{m\,s^{-1}}'], ['10 km/h', '10 m', '10 m/s^2']]
  - ['40^\circ', ['40', '40°', '40 degrees', 'm\angle A = 40^{\circ}', '40度'], ['40 rad', '140°', '40%']]
  - ['25°C', ['25', '25 ℃', '25 degrees Celsius', '25^\circ\text{C}', '77°F'], ['25°F', '25 K']]
  - ['$1,200', ['1200', '1200 dollars', '\$1,200.00', 'USD 1200'], ['€1200', '1200 cents', '$1,200 or $1,300']]
  - ['12.5%', ['12.5', '12.5 \%', '0.125', '12.5 percent', '百分之12.5'], ['125%', '12.5 cm', '0.125%']]
  - ['12.5', ['12.5%'], ['12.6%']]
  - ['5 million', ['5,000,000', 'five million', '5M', '500万'], ['5', '5 billion', '5 thousand']]
  - ['2 hours', ['2', '120 minutes', '2 h', 'two hrs'], ['2 minutes', '2 days']]
  - ['3 mW', ['0.003 W'], ['3 MW']]
  - ['7 cubes', ['7', '7 red cubes'], ['7 spheres']]
  - ['5 kg', ['5 KG', '5 kilograms', '5000 g'], ['5 g', '5 lbs']]
  - ['$5.2 million', ['$5.2M', '5.2 million dollars'], ['$5.2 billion']]
  - ['3 小时', ['3 hours', '180分钟'], ['3分钟']]
  - ['45%', ['45％'], ['45‰']]
not arithmetic:
  - ['3:15', ['03:15', '3:15 PM', 'The clock shows 3:15.', '3:15:00', '3：15'], ['1:05', '0.2', '3:51', '\frac{1}{5}', '315']]
  - ['4:30', ['04:30'], ['2:15']]
  - ['4:30 PM', ['4:30pm', '16:30', '4:30 p.m.'], ['4:30 AM']]
  - ['4:00', ["4 o'clock"], ['5:00']]
  - ['18-24', ['18–24', '18 to 24', '18 - 24 years', 'The 18-24 group'], ['25-31', '-6', '18', '24-18']]
  - ['-6', [], ['18-24']]
  - ['2019-2020', ['2019–2020'], ['2020-2021', '-1']]
  - ['2019/20', ['2019/20'], ['100.95']]
  - ['2020-01-02', ['January 2, 2020', '2 Jan 2020', '2020/1/2', '2020年1月2日'], ['2020-02-01', '2017']]
  - ['01/02/2020', ['1/2/2020'], ['02/04/2020', '02/01/2020']]
  - ['March 1998', ['Mar. 1998'], ['1998', 'May 1998']]
  - ['KX42', ['kx42', 'KX-42', '\text{KX42}', 'The code is KX42.'], ['XK42', '42', 'KX24']]
  - ['2B4', ['2b4'], ['4B2', '8B']]
  - ['12A', ['12a'], ['12', 'A12']]
  - ['555-123-4567', ['(555) 123-4567'], ['555-4567-123']]
  - ['1.2.3', ['1.2.3'], ['1.23', '1.2']]
  - ['3:4', ['3 : 4', '6:8', '3/4', '3 to 4'], ['4:3']]
  - ['1:2:3', ['2:4:6'], ['1:3:2']]
  - ['1990s', ['the 1990s'], ['1990']]
  - ['9:00-10:00', ['09:00 - 10:00'], ['8:00-9:00']]
  - ['N/A', ['n/a'], ['A/N']]
option letters:
  - ['B',
     ['B (a kettle)', 'B.40°', '答案：B', '（B）', 'b', '**B**', '\text{(B)}', 'Option B', 'B) 12', 'B. Paris', 'B: cat', 'Ｂ',
      'The answer is B.', 'The correct option is (B) 40.', '故选B。', 'B、40°', 'B - a kettle', 'B. cat', 'I choose B.',
      'The answer is B. It cannot be option A.', 'B is correct because A is a cup.', 'B, not A', '[B]', 'B. A and C',
      "Answer: B\n\nExplanation:\nA. is a cup\nC. is a pot", 'Option A is wrong. Option B is correct.', '选项B正确',
      'A kettle is shown, so B.', 'B. The answer shows a kettle', 'The answer is B because option C is a pot.'],
     ['A', 'C. Paris', 'AB', 'Bob', 'Vitamin B12', 'B. subtilis', 'B.C.', 'Plan B failed']]
  - ['A,C', ['AC', 'A, C', 'C and A', '(A)(C)', 'A、C', '答案：AC', 'A. one, C. three', 'Both A and C', 'The answers are A and C.'],
     ['A', 'ABC', 'A or C', 'A, B', 'A, not C']]
  - ['(B) Paris', ['B', 'Paris', 'B. Paris'], ['C', 'London', 'C. Paris']]
  - ['The answer is C.', ['C'], ['A']]
  - ['D',
     ['I would go with (D).', 'The answer is (D) because (A) and (B) are too small.', 'D. Neither A nor B', 'D. Point A',
      'The answer is A. Wait, no. The answer is D.', '答案：D。解析：A选项错误，B选项错误。', 'A, B and C are wrong, so D.'],
     ['C. D is wrong', 'D, but C is also plausible', 'Anything except D', '排除D', '3D']]
  - ['B', ['B (False)', 'b. kettle', '{"answer": "B"}', 'It is a kettle, which is option B.'], ['B - kettle, C - pot']]
  - ['K', ['K. ten'], ['L. nine']]
letters in prose:
  - ['A',
     ['A', 'A. A cat', 'The answer is A, as B is too small.'],
     ['The answer is B. It cannot be option A.', 'A. cat B. dog C. fish D. bird', "A. Cat\nB. Dog\nC. Fish\nD. Bird",
      '(A) (B) (C) (D)', 'A, B, C, D', 'ABCD', 'A or B', 'A/B', 'A triangle', 'A is wrong', 'Not A', 'The answer is not A.',
      'The answer is A or B.', 'Answer: A. Cat B. Dog C. Fish', 'A. Or maybe B.', 'The answer is A. B is also possible.',
      'The answer is a cat.', 'A (or B)', 'The answer is B, not option A', 'A, maybe B', '不是A', 'A或B',
      'Option A, option B, option C and option D', 'The answer is B. The answer is A.', "I don't think the answer is A"]]
  - ['E', ['E. none of these'], ['E. coli', 'The answer is E. coli', 'It is E. faecalis']]
  - ['C', [], ['C. elegans', 'Vitamin C is in it', '25 °C']]
  - ['E. coli', ['E. coli', 'e. coli', 'It is E. coli.'], ['E', 'E. faecalis']]
several accepted:
  - [['7', 'seven'], ['7', 'Seven'], ['8', '7 or 8']]
  - [{target: [Paris, City of Light]}, ['paris', 'the City of Light'], ['London', 'target']]
  - [{target: '12'}, ['12'], ['13']]
  - ["['cat', 'kitten']", ['kitten', 'cat'], ['dog']]
  - ['["1/2", "half"]', ['0.5'], ['2']]
  - [[3, 4], ['3', '4', '[3, 4]'], ['5', '3 or 4']]
  - [[], [], ['[]', '0', 'None']]
  - [{target: []}, [], ['[]']]
  - [['', null], [], ['None', ' ']]
lists:
  - ['(1, 2)', ['(1,2)', '\left( 1, 2 \right)', '1, 2', '(1.0, 4/2)', 'The point is (1, 2).', '1 < x < 2'], ['(2, 1)', '[1, 2]', '1', '(1, 2, 3)']]
  - ['[0, \infty)', ['[0,+\infty)', '[0, ∞)', 'x \ge 0'], ['(0, \infty)']]
  - ['\{1, 2, 3\}', ['\{3,2,1\}', '1, 2 and 3', '{1,2,3}'], ['\{1, 2\}', '\{1, 2, 3, 4\}']]
  - ['2, -2', ['-2, 2', 'x = 2 or x = -2', '\pm 2'], ['2', '2, 2']]
  - ['x = 2, y = 3', ['y=3, x=2', '(2, 3)'], ['x=3, y=2']]
  - ['[2014, 2016]', ['[2014,2016]', '2014, 2016'], ['2014']]
  - ['red, blue', ['blue and red', 'They are red and blue.'], ['red', 'red or blue', 'red, blue, green']]
  - ['(100,200)', ['(100, 200)'], ['100200']]
  - ['(3, -4)', ['(x, y) = (3, -4)', 'A(3, -4)', '（3，-4）'], ['(3,-4) or (4,-3)']]
  - ['x < -1 \text{ or } x > 2', ['x>2 or x<-1', '(-\infty,-1)\cup(2,\infty)'], ['x > 2']]
  - ['①②④', ['①、②、④'], ['124']]
expressions:
  - ['2x + 1', ['1 + 2x', 'y = 2x+1', '2*x+1', 'The expression is $2x + 1$.'], ['2x - 1', '2y + 1', '3']]
  - ['x^2 - 1', ['(x-1)(x+1)', 'x² − 1', 'x**2 - 1'], ['x^2 + 1']]
  - ['\pi r^2 h', ['h \pi r^2', 'πr²h'], ['\pi r^2']]
  - ['y = 2x + 3', ['y = 3 + 2x', '2x + 3', '2x - y + 3 = 0'], ['y = 2x - 3']]
  - ['x > 3', ['3 < x', '(3, \infty)'], ['x \ge 3', '3']]
  - ['4 a', ['4a', 'a \cdot 4'], ['4']]
  - ['3 + 4i', ['4i + 3'], ['3 - 4i']]
  - ['\frac{a}{b}', ['a/b'], ['b/a']]
  - ['(-\infty, 1) \cup (2, \infty)', ['(2,\infty) ∪ (-\infty,1)'], ['(1, 2)']]
  - ['\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}', ['\begin{bmatrix}1&2\\3&4\end{bmatrix}'], ['\begin{pmatrix}1&3\\2&4\end{pmatrix}']]
  - ['\frac{mgh}{xyz}', ['\frac{hmg}{xyz}'], ['\frac{xyz}{mgh}']]
  - ['1 \pm \sqrt{19}', ['1+\sqrt{19}, 1-\sqrt{19}'], ['1+\sqrt{19}']]
text:
  - ['yes', ['Yes.', '**Yes**', 'Yes, it is.', 'True', '是的', 'Yes, there is no gap.', 'The answer is yes'],
     ['No', 'yes or no', 'Yes/No', 'eyes', 'Yes. Actually, no.', '不是']]
  - [false, ['False', 'no', 'No, it is not.', 'The statement is false.'], ['True', 'not false', 'on']]
  - ['New York', ['new york', '"New York"', '\text{New York}', 'NEW YORK.'], ['York', 'New York or Boston', 'New Jersey']]
  - ['the Eiffel Tower', ['Eiffel Tower'], ['Tower']]
  - ['Café', ['cafe'], ['face']]
  - ['Route 66', ['route 66'], ['66', 'Highway 66']]
  - ['12 Main Street', ['12 main street'], ['12', '12 Oak Street']]
  - ['C++', ['c++'], ['C', 'C#']]
  - ['Johnson & Johnson', ['Johnson and Johnson'], ['Johnson']]
  - ['\angle ABC', ['∠ABC', 'angle ABC'], ['\angle ACB']]
  - ['H2O', ['H₂O', '\mathrm{H_2O}'], ['HO2']]
  - ['三角形', ['三角形', '是三角形'], ['四边形', '3']]
  - ['not enough information', ['Not enough information.'], ['enough information']]
  - ['R. J. Reynolds Tobacco Co.', ['R.J. Reynolds Tobacco Co'], ['R']]
