"""The names in scikit-learn's pickled models that have been reviewed.

Before you add a class, follow each of its attributes to the C code that prediction can reach, and
to any place where text becomes a method, a module or a path. `checks` must cover what you find.
"""

from archiver.pickling.profiles.catalog import dotted

CHECKED_VERSIONS = ("1.9", "1.10")
"""The releases whose C code `checks` and `native` were compared with. setup.cfg has the limit."""

_CLASSES = {
    "_loss.link": "HalfLogitLink IdentityLink Interval LogLink LogitLink MultinomialLogit",
    "_loss.loss": """AbsoluteError ExponentialLoss HalfBinomialLoss HalfGammaLoss
        HalfMultinomialLoss HalfPoissonLoss HalfSquaredError HalfTweedieLoss HalfTweedieLossIdentity
        HuberLoss PinballLoss""",
    "calibration": """CalibratedClassifierCV _CalibratedClassifier _SigmoidCalibration
        _TemperatureScaling""",
    "cluster._affinity_propagation": "AffinityPropagation",
    "cluster._agglomerative": "AgglomerativeClustering FeatureAgglomeration",
    "cluster._bicluster": "SpectralBiclustering SpectralCoclustering",
    "cluster._birch": "Birch _CFNode _CFSubcluster",
    "cluster._bisect_k_means": "BisectingKMeans _BisectingTree",
    "cluster._dbscan": "DBSCAN",
    "cluster._hdbscan.hdbscan": "HDBSCAN",
    "cluster._kmeans": "KMeans MiniBatchKMeans",
    "cluster._mean_shift": "MeanShift",
    "cluster._optics": "OPTICS",
    "cluster._spectral": "SpectralClustering",
    "compose._column_transformer": "ColumnTransformer make_column_selector",
    "compose._target": "TransformedTargetRegressor",
    "covariance._elliptic_envelope": "EllipticEnvelope",
    "covariance._empirical_covariance": "EmpiricalCovariance",
    "covariance._graph_lasso": "GraphicalLasso GraphicalLassoCV",
    "covariance._robust_covariance": "MinCovDet",
    "covariance._shrunk_covariance": "LedoitWolf OAS ShrunkCovariance",
    "cross_decomposition._pls": "CCA PLSCanonical PLSRegression PLSSVD",
    "decomposition._dict_learning": "DictionaryLearning MiniBatchDictionaryLearning SparseCoder",
    "decomposition._factor_analysis": "FactorAnalysis",
    "decomposition._fastica": "FastICA",
    "decomposition._incremental_pca": "IncrementalPCA",
    "decomposition._kernel_pca": "KernelPCA",
    "decomposition._lda": "LatentDirichletAllocation",
    "decomposition._nmf": "MiniBatchNMF NMF",
    "decomposition._pca": "PCA",
    "decomposition._sparse_pca": "MiniBatchSparsePCA SparsePCA",
    "decomposition._truncated_svd": "TruncatedSVD",
    "discriminant_analysis": "LinearDiscriminantAnalysis QuadraticDiscriminantAnalysis",
    "dummy": "DummyClassifier DummyRegressor",
    "ensemble._bagging": "BaggingClassifier BaggingRegressor",
    "ensemble._forest": """ExtraTreesClassifier ExtraTreesRegressor RandomForestClassifier
        RandomForestRegressor RandomTreesEmbedding""",
    "ensemble._gb": "GradientBoostingClassifier GradientBoostingRegressor",
    "ensemble._hist_gradient_boosting.binning": "_BinMapper",
    "ensemble._hist_gradient_boosting.gradient_boosting": """HistGradientBoostingClassifier
        HistGradientBoostingRegressor""",
    "ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "ensemble._iforest": "IsolationForest",
    "ensemble._stacking": "StackingClassifier StackingRegressor",
    "ensemble._voting": "VotingClassifier VotingRegressor",
    "ensemble._weight_boosting": "AdaBoostClassifier AdaBoostRegressor",
    "feature_extraction._dict_vectorizer": "DictVectorizer",
    "feature_extraction._hash": "FeatureHasher",
    "feature_extraction.text": "CountVectorizer HashingVectorizer TfidfTransformer TfidfVectorizer",
    "feature_selection._from_model": "SelectFromModel",
    "feature_selection._rfe": "RFE RFECV",
    "feature_selection._sequential": "SequentialFeatureSelector",
    "feature_selection._univariate_selection": """GenericUnivariateSelect SelectFdr SelectFpr
        SelectFwe SelectKBest SelectPercentile""",
    "feature_selection._variance_threshold": "VarianceThreshold",
    "frozen._frozen": "FrozenEstimator",
    "gaussian_process._gpc": "GaussianProcessClassifier _BinaryGaussianProcessClassifierLaplace",
    "gaussian_process._gpr": "GaussianProcessRegressor",
    "gaussian_process.kernels": """CompoundKernel ConstantKernel DotProduct ExpSineSquared
        Exponentiation Matern PairwiseKernel Product RBF RationalQuadratic Sum WhiteKernel""",
    "impute._base": "MissingIndicator SimpleImputer",
    "impute._iterative": "IterativeImputer",
    "impute._knn": "KNNImputer",
    "isotonic": "IsotonicRegression",
    "kernel_approximation": """AdditiveChi2Sampler Nystroem PolynomialCountSketch RBFSampler
        SkewedChi2Sampler""",
    "kernel_ridge": "KernelRidge",
    "linear_model._base": "LinearRegression",
    "linear_model._bayes": "ARDRegression BayesianRidge",
    "linear_model._coordinate_descent": """ElasticNet ElasticNetCV Lasso LassoCV MultiTaskElasticNet
        MultiTaskElasticNetCV MultiTaskLasso MultiTaskLassoCV""",
    "linear_model._glm.glm": "GammaRegressor PoissonRegressor TweedieRegressor",
    "linear_model._huber": "HuberRegressor",
    "linear_model._least_angle": "Lars LarsCV LassoLars LassoLarsCV LassoLarsIC",
    "linear_model._logistic": "LogisticRegression LogisticRegressionCV",
    "linear_model._omp": "OrthogonalMatchingPursuit OrthogonalMatchingPursuitCV",
    "linear_model._passive_aggressive": "PassiveAggressiveClassifier PassiveAggressiveRegressor",
    "linear_model._perceptron": "Perceptron",
    "linear_model._quantile": "QuantileRegressor",
    "linear_model._ransac": "RANSACRegressor",
    "linear_model._ridge": "Ridge RidgeCV RidgeClassifier RidgeClassifierCV",
    "linear_model._stochastic_gradient": "SGDClassifier SGDOneClassSVM SGDRegressor",
    "linear_model._theil_sen": "TheilSenRegressor",
    "manifold._classical_mds": "ClassicalMDS",
    "manifold._isomap": "Isomap",
    "manifold._locally_linear": "LocallyLinearEmbedding",
    "manifold._mds": "MDS",
    "manifold._spectral_embedding": "SpectralEmbedding",
    "manifold._t_sne": "TSNE",
    "metrics._scorer": "_CurveScorer _MultimetricScorer _PassthroughScorer _Scorer",
    "mixture._bayesian_mixture": "BayesianGaussianMixture",
    "mixture._gaussian_mixture": "GaussianMixture",
    "model_selection._classification_threshold": """FixedThresholdClassifier
        TunedThresholdClassifierCV""",
    "model_selection._search": "GridSearchCV RandomizedSearchCV",
    "model_selection._search_successive_halving": """HalvingGridSearchCV HalvingRandomSearchCV
        _SubsampleMetaSplitter""",
    "model_selection._split": """GroupKFold GroupShuffleSplit KFold LeaveOneGroupOut LeaveOneOut
        LeavePGroupsOut LeavePOut PredefinedSplit RepeatedKFold RepeatedStratifiedKFold ShuffleSplit
        StratifiedGroupKFold StratifiedKFold StratifiedShuffleSplit TimeSeriesSplit
        _CVIterableWrapper""",
    "multiclass": "OneVsOneClassifier OneVsRestClassifier OutputCodeClassifier _ConstantPredictor",
    "multioutput": "ClassifierChain MultiOutputClassifier MultiOutputRegressor RegressorChain",
    "naive_bayes": "BernoulliNB CategoricalNB ComplementNB GaussianNB MultinomialNB",
    "neighbors._classification": "KNeighborsClassifier RadiusNeighborsClassifier",
    "neighbors._graph": "KNeighborsTransformer RadiusNeighborsTransformer",
    "neighbors._kde": "KernelDensity",
    "neighbors._lof": "LocalOutlierFactor",
    "neighbors._nca": "NeighborhoodComponentsAnalysis",
    "neighbors._nearest_centroid": "NearestCentroid",
    "neighbors._regression": "KNeighborsRegressor RadiusNeighborsRegressor",
    "neighbors._unsupervised": "NearestNeighbors",
    "neural_network._multilayer_perceptron": "MLPClassifier MLPRegressor",
    "neural_network._rbm": "BernoulliRBM",
    "neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "pipeline": "FeatureUnion Pipeline",
    "preprocessing._data": """Binarizer KernelCenterer MaxAbsScaler MinMaxScaler Normalizer
        PowerTransformer QuantileTransformer RobustScaler StandardScaler""",
    "preprocessing._discretization": "KBinsDiscretizer",
    "preprocessing._encoders": "OneHotEncoder OrdinalEncoder",
    "preprocessing._function_transformer": "FunctionTransformer",
    "preprocessing._label": "LabelBinarizer LabelEncoder MultiLabelBinarizer",
    "preprocessing._polynomial": "PolynomialFeatures SplineTransformer",
    "preprocessing._target_encoder": "TargetEncoder",
    "random_projection": "GaussianRandomProjection SparseRandomProjection",
    "semi_supervised._label_propagation": "LabelPropagation LabelSpreading",
    "semi_supervised._self_training": "SelfTrainingClassifier",
    "svm._classes": "LinearSVC LinearSVR NuSVC NuSVR OneClassSVM SVC SVR",
    "tree._classes": """DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier
        ExtraTreeRegressor""",
    "utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
}
_SCORES = {
    "feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "feature_selection._univariate_selection": "chi2 f_classif f_regression r_regression",
    "metrics._classification": """accuracy_score balanced_accuracy_score brier_score_loss
        cohen_kappa_score d2_brier_score d2_log_loss_score f1_score fbeta_score hamming_loss
        jaccard_score log_loss matthews_corrcoef precision_score recall_score zero_one_loss""",
    "metrics._ranking": "average_precision_score roc_auc_score top_k_accuracy_score",
    "metrics._regression": """d2_absolute_error_score explained_variance_score max_error
        mean_absolute_error mean_absolute_percentage_error mean_gamma_deviance mean_pinball_loss
        mean_poisson_deviance mean_squared_error mean_squared_log_error median_absolute_error
        r2_score root_mean_squared_error root_mean_squared_log_error""",
    "metrics._scorer": "negative_likelihood_ratio positive_likelihood_ratio",
    "metrics.cluster._supervised": """adjusted_mutual_info_score adjusted_rand_score
        completeness_score fowlkes_mallows_score homogeneity_score mutual_info_score
        normalized_mutual_info_score rand_score v_measure_score""",
}
_DISTANCES = """BrayCurtis Canberra Chebyshev Dice Euclidean Hamming Haversine Jaccard Kulsinski
    Mahalanobis Manhattan Matching Minkowski RogersTanimoto RussellRao SEuclidean SokalMichener
    SokalSneath"""
_C_LOSSES = {
    "_loss._loss": """CyAbsoluteError CyExponentialLoss CyHalfBinomialLoss CyHalfGammaLoss
        CyHalfMultinomialLoss CyHalfPoissonLoss CyHalfSquaredError CyHalfTweedieLoss
        CyHalfTweedieLossIdentity CyHuberLoss CyPinballLoss""",
    "linear_model._sgd_fast": """EpsilonInsensitive Hinge ModifiedHuber SquaredEpsilonInsensitive
        SquaredHinge""",
}

CLASSES = dotted(_CLASSES, "sklearn.")
"""The classes whose state is a dict of attributes."""
SCORES = dotted(_SCORES, "sklearn.")
FUNCTIONS = {
    **dict.fromkeys(SCORES, "score_func _score_func"),
    "numpy.mean": "pooling_func",
    "sklearn.cluster._kmeans._kmeans_single_elkan": "_kmeans_single",
    "sklearn.cluster._kmeans._kmeans_single_lloyd": "_kmeans_single",
    "sklearn.utils.validation.check_array": "",
    "scipy._lib.array_api_compat.numpy._aliases.asarray": "",
}
"""The functions that scikit-learn stores in models, and the attributes that may hold them."""
C_LOSSES = dotted(_C_LOSSES, "sklearn.")
DISTANCES = frozenset(
    f"sklearn.metrics._dist_metrics.{each}Distance64" for each in _DISTANCES.split()
)
SEARCH_TREES = dotted({"_ball_tree": "BallTree", "_kd_tree": "KDTree"}, "sklearn.neighbors.")
MAKERS = dotted(
    dict.fromkeys(
        ("metrics._dist_metrics", "neighbors._ball_tree", "neighbors._kd_tree"), "newObj"
    ),
    "sklearn.",
)
"""The functions by which pickle makes an empty distance or search tree."""
SPARSE = dotted(
    {f"_{each}": f"{each}_array {each}_matrix" for each in ("coo", "csc", "csr")}, "scipy.sparse."
)
DISTRIBUTIONS = dotted(
    {
        "_continuous_distns": """beta_gen expon_gen gamma_gen lognorm_gen norm_gen reciprocal_gen
            uniform_gen""",
        "_discrete_distns": "randint_gen",
    },
    "scipy.stats.",
)
FROZEN = dotted({"scipy.stats._distn_infrastructure": "rv_continuous_frozen rv_discrete_frozen"})
NUMBER_TYPES = dotted({"numpy": "floating integer number"})

TREE = "sklearn.tree._tree.Tree"
BUNCH = "sklearn.utils._bunch.Bunch"
TRIPLET = "sklearn.impute._iterative._ImputerTriplet"
MULTINOMIAL = "sklearn._loss._loss.__pyx_unpickle_CyHalfMultinomialLoss"
SPLINE = "scipy.interpolate._bsplines.BSpline"
INNER_SPLINE = "scipy.interpolate._bsplines._BSpline"
"""Since SciPy 1.18, a BSpline keeps its data in one of these."""
PARTIAL = "functools.partial"
VECTORIZE, GETATTR = "numpy.vectorize", "builtins.getattr"
METHODS = dotted(
    {
        "scipy.stats._discrete_distns.randint_gen": "_entropy",
        "sklearn.ensemble._hist_gradient_boosting.gradient_boosting.BaseHistGradientBoosting": (
            "_raw_predict"
        ),
    }
)
"""The methods that objects store bound to themselves. VECTORIZE and GETATTR serve only these."""

NEW_INDEX = "pandas.core.indexes.base._new_Index"
NEW_PANDAS_ARRAY = "pandas._libs.arrays.__pyx_unpickle_NDArrayBacked"
NEW_ARROW_ARRAY, ARROW_TYPE = "pyarrow.lib._restore_array", "pyarrow.lib.type_for_alias"
LABELS = {NEW_INDEX, NEW_PANDAS_ARRAY, NEW_ARROW_ARRAY, ARROW_TYPE} | dotted(
    {
        "pandas": "Index NA StringDtype",
        "pandas._libs.missing": "NA",
        "pandas.arrays": "ArrowStringArray StringArray",
        "pandas.core.indexes.base": "Index",
        "pyarrow.lib": "py_buffer",
    }
)
"""The names in a plain pickle of an index of column labels, and of pandas' missing value."""

NAMES = frozenset().union(
    *(CLASSES, FUNCTIONS, C_LOSSES, DISTANCES, SEARCH_TREES, MAKERS),
    *(SPARSE, DISTRIBUTIONS, FROZEN, NUMBER_TYPES, METHODS, LABELS),
    (TREE, BUNCH, TRIPLET, MULTINOMIAL, SPLINE, INNER_SPLINE, PARTIAL, VECTORIZE, GETATTR),
)
SHARED = {*FUNCTIONS, *NUMBER_TYPES, *DISTRIBUTIONS, *FROZEN, *LABELS, PARTIAL, VECTORIZE, GETATTR}
"""The names that lose their rule if the caller trusts them by name."""
